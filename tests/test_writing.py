import csv
import io
import random

import numpy as np
import pytest

from jaxffn.tables.output import write_csv
from jaxffn.tables.table import Column


def column(cells):
    if isinstance(cells, np.ndarray):
        return Column("number", cells)
    codes = [-1 if cell is None else code for code, cell in enumerate(cells)]
    return Column("text", np.array(codes, np.int32), cells)


def written(*chunks):
    file = io.BytesIO()
    write_csv(({name: column(cells) for name, cells in chunk.items()} for chunk in chunks), file)
    return file.getvalue().decode()


def test_one_header_and_no_needless_quotes():
    first = {"p": ["a b", None], "q": np.array([0.1, -1], np.float32)}
    second = {"p": ['x,"y"'], "q": np.array([2**53 + 1])}
    expected = 'p,q\na b,0.1\n,-1\n"x,""y""",9007199254740993\n'
    assert written(first, second) == expected


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+2", "@x", "\tx", " =1", "\uff1d1", "-1\n=2"])
def test_formulas_become_text(text):
    rows = list(csv.reader(io.StringIO(written({text: [text]}))))
    assert rows == [["'" + text]] * 2


def test_numbers_stay_as_they_are():
    assert written({"-1": ["-1", "+2.5", "-1e-3", "a=b"]}) == "-1\n-1\n+2.5\n-1e-3\na=b\n"


def test_empty_cells_and_empty_tables():
    assert written({"d": ["a", None]}) == 'd\na\n""\n'
    assert written({"a": [], "b": []}) == "a,b\n"


def test_the_csv_module_reads_it_back():
    random_ = random.Random(0)
    texts = ["a" + "".join(random_.choices('ü ,;"\r\n\tb', k=4)) for _ in range(300)]
    numbers = [random_.gauss(0, 1e6) for _ in texts]
    parts = [{"text": texts[rows], "number": np.array(numbers[rows])} for rows in np.s_[:7, 7:]]
    _, *rows = csv.reader(io.StringIO(written(*parts), newline=""))
    assert [(text, float(number)) for text, number in rows] == list(
        zip(texts, numbers, strict=True)
    )
