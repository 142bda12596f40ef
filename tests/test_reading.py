"""Text files and workbooks as people save them."""

import csv
import gzip
import io
import random
from datetime import datetime

import openpyxl
import pytest
from plain import cells_of, chunks_of, rows_of, table_of
from processes import output_of

from jaxffn.errors import DataError
from jaxffn.spec.data import FileFormat
from jaxffn.tables import request as limits

CLEAN = "city,price,n\nZürich,1.5,3\nNew York,-20.25,\nOslo,7,12\n"
COLUMNS = {"city": ["Zürich", "New York", "Oslo"], "price": [1.5, -20.25, 7], "n": [3, None, 12]}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="t.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def read(saved):
    def read(content, names=(), kinds=None, only=False, ignore=(), **format):
        options = {"names": names, "kinds": kinds or {}, "only": only, "ignore": ignore}
        return cells_of(table_of(saved(content), FileFormat(**format), **options))

    return read


def column(*cells):
    return "id;v\n" + "".join(f"{row};{cell}\n" for row, cell in enumerate(cells))


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("-20.25", '"-20,25"'),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,\n"),
    "quoted blank rows": CLEAN + '"","",""\n',
    "spaces": CLEAN.replace(",", " , "),
    "space before a quote": CLEAN.replace(",1.5", ', "1.5"'),
    "title": "Prices\n\n" + CLEAN,
    "padded title": "Prices,,\n,,\n" + CLEAN,
    "export details": "Exported,2024-01-02\nBy,me\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the header": CLEAN.replace("\n", ",\n", 1),
    "trailing separator below the header": CLEAN.replace("\n", ",\n").replace("n,\n", "n\n"),
    "saved twice": CLEAN.replace(",", ";").replace("\n", ";;,,\n") + ";;;;,,,\n",
    "marks": CLEAN.replace("25,", "25,n/a"),
    "typographic minus": CLEAN.replace("-", "−"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
}


@pytest.mark.parametrize("quirk", SAME)
def test_quirks_read_like_the_clean_file(read, quirk):
    assert read(SAME[quirk], ["price"]) == COLUMNS
    assert quirk == "export details" or read(SAME[quirk]) == COLUMNS


@pytest.mark.parametrize(
    ("content", "message", "format"),
    [
        (CLEAN.encode("latin-1"), "line 2.*data.encoding=cp1252", {"encoding": "latin-1"}),
        (CLEAN.encode("utf-16"), "data.encoding=utf-16", {"encoding": "utf-16"}),
        (CLEAN + "\nSource: us\n", "line 6.*data.skip_footer", {"skip_footer": 1}),
        (CLEAN + "Total,-11.75,15\n", "line 5.*totals.*skip_footer", {"skip_footer": 1}),
        (CLEAN.partition("\n")[2], "no header.*data.header", {"header": tuple(COLUMNS)}),
        (CLEAN.replace("25,", "25,lots"), "line 3: 'lots'.*'n'.*missing=lots", {"missing": "lots"}),
        ('"open\n' + CLEAN, "", {"skip": 1}),
    ],
)
def test_a_message_names_the_setting_that_helps(read, content, message, format):
    with pytest.raises(DataError, match=message or "t.csv"):
        read(content, ["price"])
    assert read(content, ["price"], **format) == COLUMNS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (CLEAN + "Bern,1\nRome,2,3\n", "line 5: this row has 2 cells"),
        (CLEAN + "Bern, CH,1,2\n", "line 5: this row has 4 cells"),
        (CLEAN.replace("\n", ",\n") + "Bern, CH,1,2,\n", "line 5: this row has 5 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3: a quote opens"),
        ('a,b\n1,x\n2,"y\n3,"z\n4,w\n', "line 3: a quote opens"),
        ('a,b\n"x\ny",1\n\n,\nz,2\nw,oops\n', "line 7: 'oops'"),
        ("a,b,a\n1,2,3\n", "columns 1 and 3 are both called 'a'"),
        (column("1,234", "12"), "line 2: '1,234'.*thousands=,.*decimal=,"),
        (column("1.5", "1,234.5"), "line 3: '1,234.5'.*thousands=,"),
        (column("1.5", "2.5", "3,5"), "line 4: '3,5'.*decimal mark"),
        ("a;b\n1,5;1.234\n", "'1.234'.*two ways"),
        (column("01/02/2024", "03/04/2024"), "line 2.*data.date_format"),
        (column("13/01/2024", "14/01/2024", "31/02/2024"), "line 4: '31/02/2024'.*not a date"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


DAY = datetime(2024, 1, 31)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["9007199254740993", "NA", "+1"], {}, [2**53 + 1, None, 1]),
        (["12345678901234567890", "1"], {}, ["12345678901234567890", "1"]),
        (["00123", "5"], {}, ["00123", "5"]),
        (["5"] * 150 + ["007"], {}, ["5"] * 150 + ["007"]),
        (["5"] * 150 + ["0.5"], {}, [5.0] * 150 + [0.5]),
        (["0x1F", "0x20"], {}, ["0x1F", "0x20"]),
        (["1e3", "nan", "?", "-", "#N/A"], {}, [1000.0, None, None, None, None]),
        (["NA", "None", "EU", "?", ""], {}, ["NA", "None", "EU", None, None]),
        (["NA", "1.0", " 007 ", "?"], {"kinds": {"v": "category"}}, ["NA", "1.0", "007", None]),
        (["007", "8"], {"kinds": {"v": "number"}}, [7, 8]),
        (["TRUE", "false", "NA"], {}, [True, False, None]),
        (["yes", "no"], {}, ["yes", "no"]),
        (["Yes", "0", ""], {"kinds": {"v": "boolean"}}, [True, False, None]),
        (["", "NA"], {"kinds": {"v": "date"}}, [None, None]),
        (["-200", "-200,0", "1,5"], {"missing": [-200]}, [None, None, 1.5]),
        (["1,234.5", "12"], {"thousands": ","}, [1234.5, 12.0]),
        (["1.234,5", "1.000"], {"thousands": "."}, [1234.5, 1000.0]),
        (["1\xa0234,5", "2 000"], {"thousands": " "}, [1234.5, 2000.0]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["2024-01-31", "NA"], {}, [DAY, None]),
        (["2024-01-31T01:00:00+01:00", "2024-01-31"], {}, [DAY, DAY]),
        (["31/01/2024", "01/02/2024 10:30"], {}, [DAY, datetime(2024, 2, 1, 10, 30)]),
        (["1/31/2024 1:00 PM"], {}, [DAY.replace(hour=13)]),
        (["31 Jan 2024"], {}, [DAY]),
        (["01/02/24", "2024-01-31"], {"date_format": "%d/%m/%y"}, [datetime(2024, 2, 1), DAY]),
        (["20240131"], {"date_format": "%Y%m%d", "kinds": {"v": "date"}}, [DAY]),
        (['5" disk', '"a;""b""\nc"'], {}, ['5" disk', 'a;"b"\nc']),
    ],
)
def test_cells(read, cells, options, expected):
    found = read(column(*cells), **options)["v"]
    assert [(type(cell), cell) for cell in found] == [(type(cell), cell) for cell in expected]


def test_names_match_in_any_case_but_exact_ones_win(read):
    assert read(" PRICE ,n\n1,2\n", ["price"]) == {"price": [1], "n": [2]}
    assert read("PRICE,price\n1,2\n", ["price"], only=True) == {"price": [2]}
    with pytest.raises(DataError, match=r"columns 'prize', 'size'. Did you mean 'price'"):
        read(CLEAN, ["prize", "size", "n"])


def test_a_value_that_equals_a_wanted_name_is_not_the_header(read):
    with pytest.raises(DataError, match="no column 'cat'"):
        read("name,kind\nrex,dog\ntom,cat\nkit,cat\n", ["cat"])


def test_a_problem_in_an_unused_column_is_no_error(read):
    content = "a,b,c,c\n1,1,,\n2,2,,\n,oops,,\n"
    assert (
        read(content, ["a"], only=True) == read(content, ignore=["b", "c"]) == {"a": [1, 2, None]}
    )


def test_columns_without_names_go_by_position(read):
    assert read(",a,\n1,5,\n2,6,\n") == {"x1": [1, 2], "a": [5, 6]}
    assert read(",x1\n1,5\n") == {"x1_": [1], "x1": [5]}
    assert read("1, a\n2, ?\n", header=False) == {"x1": [1, 2], "x2": ["a", None]}


def test_a_format_without_a_header_also_reads_a_file_with_one(read):
    assert read("x2,x1\n1,2\n", ["x1", "x2"], header=False) == {"x1": [2], "x2": [1]}
    assert read("a,b\n1,2\n", ["a"], header=["a", "b"]) == {"a": [1], "b": [2]}


def test_white_space_separates(read):
    content = "1\t2\n3\t\t4\n5\t6\n"
    with pytest.raises(DataError, match=r"line 2.*separator=whitespace"):
        read(content, header=False)
    expected = {"x1": [1, 3, 5], "x2": [2, 4, 6]}
    assert read(content, header=False, separator="whitespace") == expected
    assert read(" 1  2\n 3  4\n 5  6\n", header=False) == expected


def test_one_column(read):
    assert read('a\n1\n""\n\n3\n') == {"a": [1, None, 3]}
    assert read("city\nNew York\nSan Jose\n") == {"city": ["New York", "San Jose"]}


@pytest.mark.parametrize(
    ("content", "format", "notice"),
    [
        (column(1, -999, 3), {}, "data.missing=-999"),
        (column(1, 2, 3, 4, "A5", "B6"), {}, "mixes numbers with text"),
        (column(*(f"{n} {'kg' if n % 2 else 'lb'}" for n in range(30))), {}, "it mixes '"),
        (CLEAN, {"skip_footer": 1}, "skip_footer leaves out"),
        ("Prices\n" + CLEAN, {}, "header is on line 2"),
    ],
)
def test_notices(read, caplog, content, format, notice):
    read(CLEAN + "Bern,-999,1\nRome,-998,1\n")
    assert not caplog.text
    read(content, **format)
    assert notice in caplog.text


def test_compressed_and_broken_files(saved, tmp_path):
    packed = gzip.compress(CLEAN.encode())
    assert cells_of(table_of(saved(packed, "T.CSV.GZ"))) == COLUMNS
    for name in ("a.csv.gz", "a.parquet", "a.xlsx", "a.npy", "a.npz", "a.csv"):
        with pytest.raises(DataError, match=name):
            table_of(saved(packed[:-12], name))
    with pytest.raises(DataError, match=r"does not exist. Did you mean 'a.csv'"):
        table_of(tmp_path / "aa.csv")


def test_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("Data")
    for row in [[], ["Prices"], ["Price", "code", "day", "ok"], [1.5, "007", DAY, True], []]:
        sheet.append(row)
    sheet.append(["n/a", 12, DAY.replace(hour=9), False])
    book.save(path := tmp_path / "t.xlsx")
    table = table_of(path, names=["price"])
    assert cells_of(table) == {
        "price": [1.5, None],
        "code": ["007", "12"],
        "day": [DAY, DAY.replace(hour=9)],
        "ok": [True, False],
    }
    assert table.where(1).endswith("t.xlsx, row 6")
    with pytest.raises(DataError, match="Did you mean 'Data'"):
        table_of(path, FileFormat(sheet="Date"))


@pytest.mark.parametrize(
    "format",
    [
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"encoding": "unicode_escape"},
        {"separator": ";;"},
        {"separator": '"'},
        {"date_format": "dd/mm/yyyy"},
        {"date_format": "%Y%Y"},
        {"decimal": ",", "thousands": ","},
    ],
)
def test_bad_settings_are_refused(format):
    with pytest.raises(ValueError, match=next(iter(format))):
        FileFormat(**format)


@pytest.mark.parametrize("seed", range(40))
def test_what_the_csv_module_writes_comes_back(saved, monkeypatch, seed):
    random_ = random.Random(seed)
    monkeypatch.setattr(limits, "CHUNK_BYTES", random_.choice([257, 700, 1 << 20]))
    separator, end = random_.choice(",;\t|"), random_.choice(["\n", "\r\n", "\r"])
    decimal = random_.choice(".,")
    words = ["red", "a,b", "x;y", 'say "hi"', "two\nlines", "Ünï 吊", "NA"][: 2 + seed % 6]
    makers = {
        "whole": lambda: random_.randrange(-(2**62), 2**62),
        "real": lambda: random_.gauss(0, 100),
        "word": lambda: random_.choice(words),
        "flag": lambda: random_.random() < 0.5,
        "day": lambda: datetime(2024, random_.randint(1, 12), random_.randint(1, 28)),
    }
    names = random_.sample(list(makers), random_.randint(2, 5))
    rows = [
        [
            None if row and at and random_.random() < 0.2 else makers[name]()
            for at, name in enumerate(names)
        ]
        for row in range(random_.randint(1, 150))
    ]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if end == "\r" or seed % 4 == 0 else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=separator, lineterminator=end, quoting=quoting)
    writer.writerow(names)
    lines = []
    for row in rows:
        text.write(random_.choice([""] * 20 + [end, separator * (len(names) - 1) + end]))
        lines.append(len(text.getvalue().splitlines()) + 1)
        writer.writerow(repr(x).replace(".", decimal) if type(x) is float else x for x in row)
    encoding = random_.choice(["utf-8", "utf-16"])
    path, format = saved(text.getvalue().encode(encoding)), FileFormat(encoding=encoding)
    expected = [dict(zip(names, row, strict=True)) for row in rows]
    table = table_of(path, format, names=names)
    assert rows_of(table) == expected
    row = random_.randrange(len(rows))
    assert table.where(row) == f"{path}, line {lines[row]}"
    chunks = chunks_of(path, format, names=names, kinds={"word": "category"})
    assert [row for chunk in chunks for row in rows_of(chunk)] == expected


def test_files_are_read_and_written_without_importing_pandas(saved):
    path = saved("a;b;c;d\n1,5;ü;31/01/2024;true\n-999; ?;NA;\n")
    script = f"""
import io, sys
from jaxffn.spec.data import FileFormat
from jaxffn.tables.output import write_csv
from jaxffn.tables.request import Request
from jaxffn.tables.sources import Source, read_table
write_csv([read_table(Source({str(path)!r}), Request(FileFormat())).columns], io.BytesIO())
assert "pandas" not in sys.modules
"""
    output_of("-c", script)
