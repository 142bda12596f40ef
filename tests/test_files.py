"""No file is misread, and no row or file is lost, in silence. Each message's advice is followed."""

import csv
import gzip
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from datetime import date, datetime, timedelta
from pathlib import Path

import fsspec
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from fitted import fitted
from numpy.testing import assert_allclose, assert_array_equal
from pyarrow import parquet

import jaxffn as ffn
from jaxffn.cli import paths
from jaxffn.cli.main import main
from jaxffn.spec.document import parse_setting

PLAIN = [f"{i % 9 + i / 64},{i / 8}" for i in range(40)]
VALUES = [i % 9 + i / 64 for i in range(40)]
each_way = pytest.mark.parametrize("stream", [False, True], ids=["in memory", "streamed"])


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*lines, path="t.csv"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n")
    return path


def model_of(rows="t.csv", changes=None, **data):
    """Its inputs are unscaled, so `encode` shows how the cells were read."""
    spec = ffn.load_spec({"data": {"target": "y", "scale": "none", **data}})
    return fitted(ffn.override(spec, changes or {}), rows)


def advice(action, message):
    """The settings that a refusal offers, in its order."""
    with pytest.raises(ffn.DataError, match=message) as refusal:
        action()
    offers = re.findall(r"\(--set ('[^']*'|[^)]*)\)", str(refusal.value))
    return [dict([parse_setting(*shlex.split(offer))]) for offer in offers]


def first_input(model, rows="t.csv"):
    return ffn.encode(model, rows)[:, 0].tolist()


def days(*dates):
    return [(day - date(1970, 1, 1)).days for day in dates]


def with_settings(model, changes):
    return ffn.Model(ffn.override(model.spec, changes), model.params, model.encoding)


DATES = [date(2024, 1, 1) + timedelta(3 * i) for i in range(40)]


def dated(spelling, dates=DATES):
    return write("day,y", *(f'"{day:{spelling}}",{i / 8}' for i, day in enumerate(dates)))


@pytest.mark.parametrize(
    "spelling",
    ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%Y/%b/%d", "%d%b%Y", "%d-%b-%y", "%B %d, %Y"],
)
def test_dates_in_any_usual_spelling(spelling):
    assert first_input(model_of(dated(spelling))) == days(*DATES)


@pytest.mark.parametrize("spelling", ["%Y-%m", "%m/%Y", "%b %Y"])
def test_months(spelling):
    months = [date(2020 + i // 12, 1 + i % 12, 1) for i in range(40)]
    assert first_input(model_of(dated(spelling, months))) == days(*months)


def test_dates_that_are_not_recognised_get_the_setting(caplog):
    write("day,a,y", *(f"{day:%Y day %j},{line}" for day, line in zip(DATES, PLAIN, strict=True)))
    model_of()
    assert "data.date_format" in caplog.text
    assert first_input(model_of(date_format="%Y day %j")) == days(*DATES)


def test_a_model_and_a_pinned_spec_keep_the_order_of_day_and_month():
    ffn.save(model_of(dated("%d/%m/%Y")), "m")
    assert main(["new", "t.csv", "--target", "y", "--out", "pinned.yaml"]) == 0
    write("day,y", *["03/05/2024,1.5", "04/05/2024,2.5"] * 5)
    again = fitted(ffn.override(ffn.load_spec("pinned.yaml"), {"data.scale": "none"}))
    for model in (ffn.load("m"), again):
        assert first_input(model)[:2] == days(date(2024, 5, 3), date(2024, 5, 4))
    rows = {"day": ["03/05/2024", "03/25/2024"]}
    settings = advice(lambda: ffn.encode(model, rows), "row 2: '03/25/2024'.*not a date like %d/%m")
    assert first_input(with_settings(model, settings[0]), rows) == days(
        date(2024, 3, 5), date(2024, 3, 25)
    )


def test_in_prediction_no_date_is_read_by_its_neighbours():
    model, rows = model_of(dated("%Y-%m-%d")), {"day": ["25/05/2024", "03/05/2024"]}
    (settings,) = advice(lambda: ffn.encode(model, rows), "row 2: '03/05/2024'.*can be read as")
    assert first_input(with_settings(model, settings), rows) == days(
        date(2024, 5, 25), date(2024, 5, 3)
    )


def test_years_of_two_digits_need_their_century():
    born = [date(1950 + 2 * i, 1, 13) for i in range(40)]
    settings = advice(lambda: model_of(dated("%m/%d/%y", born)), "line 2: '01/13/50'.*century")
    assert first_input(model_of(changes=settings[0])) == days(*born)


def test_sparks_far_dates():
    ends = pa.array([datetime(2024, 1, 2), datetime(9999, 12, 31)] * 5, pa.timestamp("us"))
    rows = pa.table({"until": ends, "y": np.arange(10) / 8})
    parquet.write_table(rows, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert first_input(model_of("t.parquet"), "t.parquet")[:2] == days(date(2024, 1, 2), date.max)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$110.00", "-$3.50", "$(4)", "7"], [110, -3.5, -4, 7]),
        (["1,50 €", "-2,25 €"], [1.5, -2.25]),
        (["(12.5)", "3-", "4"], [-12.5, -3, 4]),
        (["12.5%", "-50 %", "0"], [0.125, -0.5, 0]),
        ([f"{n} kg" for n in range(25)], list(range(25))),
    ],
)
def test_amounts_with_signs_are_numbers_in_files_and_frames(cells, expected):
    rows = pd.DataFrame({"a": cells, "y": cells})
    rows.to_csv("t.csv", index=False)
    for source in ("t.csv", rows):
        model = model_of(source, target_scale="none")
        assert model.spec.task == "regression"
        assert [a.ravel().tolist() for a in ffn.encode(model, source, targets=True)] == [
            expected
        ] * 2


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (["$1", "$2", "€3"], [], "line 4: '€3'.*has the sign '€'"),
        (["1%", "2%", "15"], [], "line 4: '15'.*lacks the sign '%'"),
        (["$1", "$2", "$3"], ["€3"], "has the sign '€'"),
        (["1", "2", "15"], ["3%"], "has the sign '%'"),
    ],
)
def test_a_sign_that_is_in_the_way_is_named(trained, given, message):
    write("a,y", *(f"{cell},{i / 8}" for i, cell in enumerate(trained)))
    with pytest.raises(ffn.DataError, match=message):
        ffn.encode(model_of(), {"a": given})


def test_a_model_keeps_its_decimal_comma():
    model = model_of(write("a;y", "1,5;0,5", "2,25;1,5"))
    assert first_input(model, {"a": ["1,234"]}) == pytest.approx([1.234])
    assert first_input(model, {"a": ["1.234", "2.5"]}) == pytest.approx([1.234, 2.5])
    points, _ = advice(lambda: ffn.encode(model, write("a", "1.234")), "line 2: '1.234'.*two ways")
    assert first_input(with_settings(model, points)) == [1234]


def test_a_thousands_point_far_down_a_file_of_decimal_commas():
    write("a;y", *["5;0,5"] * 200, "1.234;1,5")
    points, *_ = advice(model_of, "line 202: '1.234'.*two ways")
    assert first_input(model_of(changes=points))[-1] == 1234


@each_way
@pytest.mark.parametrize("mark", ["NA", "nan", "NULL", "None"])
def test_no_missing_mark_becomes_a_class_unasked(mark, stream):
    write('"a","y"', *(f"{i / 8}," + ['"up"', '"down"', mark][i % 3] for i in range(12)))
    missing, asked = advice(lambda: model_of(stream=stream), f"line 4: the target 'y' is '{mark}'")
    assert model_of(changes=missing, stream=stream).classes == ("down", "up")
    model = model_of(changes=asked, stream=stream)
    assert set(model.classes) == set(fitted(model.spec, "t.csv").classes) == {"up", "down", mark}


def test_codes_that_training_holds_side_by_side_stay_apart():
    write("code,y", *(f"{code},{code}" for code in ["3.1", "3.10", "1", "1.0"] * 3))
    model = model_of(changes={"task": "classification"}, columns={"code": "category"})
    assert model.classes == ("1", "3.1", "3.10")
    assert ffn.encode(model, {"code": ["3.10", "1.00", "3.1"]}).argmax(1).tolist() == [2, 0, 1]


@pytest.mark.parametrize("name", [None, "day"])
@pytest.mark.parametrize("index", [np.arange(40) * 7 % 40, pd.to_datetime(DATES)], ids=["n", "d"])
def test_an_index_is_treated_alike_in_a_frame_and_its_files(index, name):
    rows = pd.DataFrame({"a": VALUES, "y": np.arange(40) / 8}, pd.Index(index, name=name))
    rows.to_csv("t.csv")
    rows.to_parquet("t.parquet")
    for source in (rows, "t.csv", "t.parquet", pd.read_csv("t.csv")):
        assert set(model_of(source).spec.data.columns) == {"a", name} - {None}


def test_only_row_numbers_are_dropped():
    count = np.arange(1, 41)
    rows = {
        "n_": count,
        "week_no": count,
        "lap_no": count,
        "order_no": count * 7 % 41,
        "y": count / 8,
    }
    for stream in (False, True):
        spec = ffn.resolve({"data": {"target": "y", "stream": stream}}, rows)
        assert list(spec.data.columns) == ["week_no", "lap_no"]


def test_indexes_that_disagree_are_refused():
    rows = pd.DataFrame({"a": VALUES, "y": np.arange(40) / 8})
    x, y = rows[["a"]], rows.y.sample(frac=1, random_state=0)
    with pytest.raises(ffn.DataError, match=r"y\.loc\[x\.index\]"):
        ffn.resolve({}, x, y)
    assert ffn.resolve({}, x, y.loc[x.index]).task == "regression"


ZONED = [f"{'ns'[i % 2]},{line}" for i, line in enumerate(PLAIN)]
SUMS = f"{sum(VALUES)},{sum(range(40)) / 8}"
HALF = f"{sum(VALUES[:20])},{sum(range(20)) / 8}"
EXTRA = {
    "a total": (42, [*ZONED, f"Total,{SUMS}"]),
    "a total on top": (2, [f"Grand total,{SUMS}", *ZONED]),
    "a total of averages": (42, [*ZONED, "Total,4.1,2.4"]),
    "a total without a label": (22, [*ZONED[:20], f",{SUMS}", *ZONED[20:]]),
    "a subtotal": (22, [*ZONED[:20], f"North total,{HALF}", *ZONED[20:], f"Total,{SUMS}"]),
    "a label among numbers": (42, [*ZONED, "s,Total,97.5"]),
    "a header again": (22, [*ZONED[:20], "zone,a,y", *ZONED[20:]]),
    "units": (2, [",degC,kW", *ZONED]),
}


@each_way
@pytest.mark.parametrize(
    "data",
    [{}, {"columns": {"a": "number"}, "other_columns": "ignore"}],
    ids=["inferred", "pinned"],
)
@pytest.mark.parametrize("kind", EXTRA)
def test_rows_that_are_not_data_are_never_trained_on(kind, data, stream):
    line, rows = EXTRA[kind]
    data = {"scale": "standard", "stream": stream, **data}
    clean = model_of(write("zone,a,y", *ZONED), **data)
    write("zone,a,y", *rows)
    (settings,) = advice(lambda: model_of(**data), f"t.csv, line {line}: this row")
    assert model_of(changes=settings, **data).encoding == clean.encoding


def test_totals_in_a_frame_and_in_prediction(capsys):
    ffn.save(model_of(write("zone,a,y", *ZONED)), "m")
    write("zone,a,y", *EXTRA["a total"][1])
    with pytest.raises(ffn.DataError, match="row 41: this row holds the totals"):
        model_of(pd.read_csv("t.csv"))
    assert main(["predict", "m", "t.csv"]) == 2
    printed = capsys.readouterr()
    assert "--set data.extra_rows=skip" in printed.err
    assert not printed.out
    for choice, count in [("skip", 40), ("keep", 41)]:
        assert (
            main(["predict", "m", "t.csv", "--out", "p.csv", "--set", f"data.extra_rows={choice}"])
            == 0
        )
        assert len(pd.read_csv("p.csv")) == count


@pytest.mark.parametrize("seed", range(30))
def test_ordinary_rows_are_not_taken_for_totals(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(6, 60), 12
    small = [
        random.integers(-3, 4, shape),
        random.poisson(0.3, shape),
        random.integers(-4, 5, shape) / 2,
    ]
    rows = pd.DataFrame(np.hstack(small)).add_prefix("c")
    rows["knee"], rows["y"] = (
        np.resize(["Total", "Partial"], len(rows)),
        random.normal(size=len(rows)),
    )
    assert len(ffn.encode(model_of(rows), rows)) == len(rows)


def test_a_last_column_that_is_always_empty_may_be_left_off():
    lines = [line + "," * (i < 15) for i, line in enumerate(PLAIN)]
    assert first_input(model_of(write("a,y,spare", *lines))) == VALUES
    with pytest.raises(ffn.DataError, match="line 17: this row has 2 cells"):
        model_of(write("a,y,spare", *lines, "1,2,3"))


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_rs_row_names_need_no_heading(separator):
    lines = ['"a","y"', *(f'"{i + 1}",{line}' for i, line in enumerate(PLAIN))]
    write(*(line.replace(",", separator) for line in lines))
    assert first_input(model_of()) == VALUES


def test_decimal_commas_between_commas_are_not_taken_for_row_names():
    with pytest.raises(ffn.DataError, match="line 2: this row has 3 cells"):
        model_of(write("a,y", *(f"{i},{i % 7},5" for i in range(40))))


def test_a_footer_after_an_empty_line():
    write("a,y", *PLAIN, "", "Source: us", "", "Checked twice", "")
    (settings,) = advice(model_of, "line 43: this row has 1 cell")
    spec = ffn.load_spec({"data": {"target": "y", "scale": "none", "source": "t.csv"}})
    assert first_input(fitted(ffn.override(spec, settings))) == VALUES


@pytest.mark.parametrize("suffix", ["dta", "feather", "pkl", "zip"])
def test_another_programs_file_is_named_as_such(suffix):
    rows, path = pd.DataFrame({"a": VALUES, "y": VALUES}), f"t.{suffix}"
    {"dta": rows.to_stata, "feather": rows.to_feather, "pkl": rows.to_pickle, "zip": rows.to_csv}[
        suffix
    ](path)
    with pytest.raises(ffn.DataError, match=r"is no table that jaxffn reads.*\.parquet"):
        model_of(path)


def test_training_skips_rows_of_bare_separators_and_predict_answers_them(caplog, capsys):
    ffn.save(model := model_of(write("a,y", *PLAIN[:20], ",", "", *PLAIN[20:])), "m")
    assert not caplog.text
    for lines in (
        ["a,b", "1,1", ",", "", "3,3"],
        ["a,b", "1,1", ",,,", "3,3"],
        ["a", "1", "", "3", ""],
    ):
        assert first_input(model, write(*lines)) == [1, 0, 3]
        assert main(["predict", "m", "t.csv"]) == 0
        assert len(capsys.readouterr().out.splitlines()) == 4


def test_a_notice_names_the_missing_target(caplog):
    model_of(
        write("a,y,z", *(f"{line},{i % 4 or ''}" for i, line in enumerate(PLAIN))),
        target=["y", "z"],
    )
    assert "Skipped 10 row(s) without a target: 10 lack 'z'." in caplog.text


def test_a_folder_loses_no_file(monkeypatch):
    model = model_of(write("a,y", *PLAIN))
    for number, path in enumerate(["parts/1.csv", "parts/2.txt", "parts/3", "elsewhere/4.csv"]):
        write("a", f"{number}", path=path)
    os.symlink("../elsewhere", "parts/4")
    os.symlink("../parts", "elsewhere/back")
    assert first_input(model, "parts") == [0, 1, 2, 3]
    write("Some notes", path="parts/notes.md")
    with pytest.raises(ffn.DataError, match=r"notes\.md has no column 'a'"):
        ffn.encode(model, "parts")

    def listing(folder, real=os.listdir):
        if folder.endswith("4"):
            raise PermissionError(13, "Permission denied", folder)
        return real(folder)

    monkeypatch.setattr(os, "listdir", listing)
    with pytest.raises(ffn.DataError, match="parts/4 cannot be read: Permission denied"):
        ffn.encode(model, "parts")


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, values in sheets.items():
        sheet = book.create_sheet(title)
        for row in [("a", "y"), *((value, value / 8) for value in values)]:
            sheet.append(row)
    return book


def test_visible_sheets_come_first():
    book = workbook(old=[1, 2], new=[3, 4])
    book["old"].sheet_state, book.active = "hidden", 1
    book.save("t.xlsx")
    assert first_input(model_of("t.xlsx"), "t.xlsx") == [3, 4]
    assert first_input(model_of("t.xlsx", sheet="old"), "t.xlsx") == [1, 2]


def test_what_is_loaded_whole_has_a_limit(monkeypatch):
    book = workbook(stray=[1, 2], tidy=[3, 4])
    book["stray"]["Z1048576"] = 1
    book.save("t.xlsx")
    with pytest.raises(ffn.DataError, match=r"'stray' spans 27,262,976 cells.*data\.sheet"):
        model_of("t.xlsx")
    assert first_input(model_of("t.xlsx", sheet="tidy"), "t.xlsx") == [3, 4]
    monkeypatch.setattr("jaxffn.tables.formats.MOST_BYTES", 10**6)
    np.savez_compressed("t.npz", x=np.zeros((10**5, 2)), y=np.zeros(10**5))
    with pytest.raises(ffn.DataError, match="loaded whole"):
        model_of("t.npz")


def test_streaming_is_chosen_by_the_size_in_memory(monkeypatch, caplog):
    monkeypatch.setattr("jaxffn.tables.sources.STREAMED_BYTES", 50_000)
    rows = pd.DataFrame({"a": [1, 2] * 2500, "y": [0.5, 1] * 2500})
    rows.to_parquet("t.parquet")
    Path("t.csv.gz").write_bytes(gzip.compress(rows.to_csv(index=False).encode()))
    for path in ("t.parquet", "t.csv.gz"):
        caplog.clear()
        with caplog.at_level("INFO", "jaxffn"):
            ffn.fit({"data": {"target": "y"}, "train": {"steps": 1}}, path)
        assert os.path.getsize(path) < 5000
        assert "Streaming 4,000 training rows" in caplog.text
    monkeypatch.setattr("jaxffn.tables.sources.host_memory", lambda: 5 * 10**4)
    with pytest.raises(ffn.DataError, match="over half of this machine's memory"):
        ffn.predict(model_of(rows), "t.parquet")


def test_streamed_weights_of_any_size():
    rows = pd.DataFrame({"a": VALUES, "y": np.arange(40) / 8})
    spec = {"data": {"target": "y", "weight": "w", "stream": True}, "train": {"epochs": 3}}
    usual, *others = (ffn.fit(spec, rows.assign(w=size)).history for size in (1, 1e-50, 1e50))
    assert others == [usual, usual]


def test_held_out_rows_have_no_effect_on_the_inputs():
    rows = pd.DataFrame({"t": range(40), "a": VALUES, "b": 1, "c": "same", "y": np.arange(40) / 8})
    spec = {"data": {"target": "y", "time": "t", "test": 0.25}}
    changed = rows.assign(b=[1] * 39 + [2], c=["same"] * 39 + ["other"])
    assert fitted(spec, rows).encoding == fitted(spec, changed).encoding


def random_table(random):
    count = random.integers(40, 400)

    def gaps(values):
        return pd.Series(values).mask(random.random(count) < random.choice([0, 0.1]))

    late = np.where(np.arange(count) < count / 2, "1.0", random.choice(["a", "b c", "3.10"], count))
    return pd.DataFrame(
        {
            "real": gaps(random.normal(1e3, 50, count).round(3)),
            "whole": gaps(random.integers(-9, 99, count)).astype("Int64"),
            "word": gaps(random.choice(["red", "NA", "a,b", 'say "hi"', "Ünï"], count)),
            "late": late,
            "rare": np.arange(count) == count - 3,
            "flag": gaps(random.random(count) < 0.5).astype("boolean"),
            "day": gaps(
                pd.Timestamp("2023-01-01")
                + pd.to_timedelta(np.sort(random.integers(0, 500, count)), "D")
            ),
            "y": random.choice(["no", "yes"], count)
            if count % 2
            else random.normal(size=count).round(4),
        }
    )


@pytest.mark.parametrize("seed", range(6))
def test_every_form_of_a_table_gives_the_same_encoding_and_answers(seed, monkeypatch):
    random = np.random.default_rng(seed)
    rows = random_table(random)
    rows.to_csv("t.csv", index=False, date_format=["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y"][seed % 3])
    rows.to_csv("comma.csv", index=False, sep=";", decimal=",")
    rows.to_parquet("t.parquet", row_group_size=int(random.integers(1, 99)))
    size = random.integers(1, 50)
    frames = [rows[start : start + size] for start in range(0, len(rows), size)]
    data = {
        "target": "y",
        "scale": ["standard", "robust", "rank"][seed // 2],
        "features": ["real*whole"],
    }
    spec = ffn.load_spec({"data": data, "hidden": [4]})
    whole = fitted(spec, rows)
    answer = ffn.predict_proba if whole.classes else ffn.predict
    x, answers = ffn.encode(whole, rows), answer(whole, rows)

    monkeypatch.setattr("jaxffn.tables.request.CHUNK_BYTES", int(random.choice([300, 1000, 5000])))
    monkeypatch.setattr("jaxffn.data.sampling.SAMPLE_ROWS", 0)
    for source in ("t.csv", "comma.csv", "t.parquet", rows, frames):
        for stream in (False, True):
            model = fitted(ffn.override(spec, {"data.stream": stream}), source)
            assert model.encoding.names == whole.encoding.names
            assert_allclose(ffn.encode(model, source), x, 1e-5, 1e-6)
            assert_allclose(answer(model, source), answers, 1e-4, 1e-5)

    model, (header, *lines) = fitted(spec, "t.csv"), Path("t.csv").read_text().splitlines()
    for count in (1, 1, 2, 7):
        chosen = random.choice(len(rows), count)
        write(header, *(lines[row] for row in chosen), path="some.csv")
        assert_allclose(answer(model, "some.csv"), answers[chosen], 1e-4, 1e-5)


def test_a_pipe_is_read_once():
    command = [sys.executable, "-m", "jaxffn", "train", "/dev/stdin", "--target", "y", "--out", "m"]
    quick = ["hidden=[]", "embedding=null", "train={epochs: 1, validation: 0}"]
    command += [word for setting in quick for word in ("--set", setting)]
    text = "\n".join(["a,y", *PLAIN])
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert "training rmse" in done.stdout, done.stderr


@pytest.mark.parametrize("command", ["train", "new"])
def test_a_table_is_read_once(command, monkeypatch):
    from jaxffn.tables import formats

    reads, real = [], formats.read_csv
    monkeypatch.setattr(formats, "read_csv", lambda *given: reads.append(1) or real(*given))
    quick = ["--set", "embedding=null", "--set", "hidden=[]", "--set", "train={epochs: 1}"]
    assert main([command, write("a,y", *PLAIN), "--target", "y", *quick]) == 0
    assert reads == [1]


def test_two_commands_at_once_choose_two_names():
    with paths.chosen(None, "m", ".onnx") as one, paths.chosen(None, "m", ".onnx") as other:
        assert (one, other) == ("m.onnx", "m-2.onnx")
    assert not os.listdir()


@pytest.mark.parametrize("name", ["run#1/m", "what?/m", "m#"])
def test_a_url_is_not_cut_short(name):
    ffn.save(ffn.build("xor"), f"memory://cut/{name}?token=secret")
    store = fsspec.filesystem("memory").store
    assert [path for path in store if path.startswith("/cut")] == [f"/cut/{name}"]
    del store[f"/cut/{name}"]


def test_sigterm_leaves_no_partial_file():
    ffn.save(model_of(write("a,y", *PLAIN)), "m")
    command = [sys.executable, "-m", "jaxffn", "predict", "m", "/dev/stdin", "--out", "p.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        while process.poll() is None and not list(Path().glob("p.csv.????????.partial")):
            time.sleep(0.02)
        time.sleep(0.1)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert sorted(os.listdir()) == ["m", "t.csv"]


def test_a_failed_write_names_its_file(fill_disk):
    fill_disk()
    with pytest.raises(OSError, match=r"Cannot write h\.csv: No space left"):
        ffn.save_history({"loss": [1.0]}, "h.csv")


def test_ids_come_back_as_they_were(capsys):
    ffn.save(model_of(write("a,y", *PLAIN), missing=["X"]), "m")
    ids = ["?", "#N/A", "X", " 007 ", "1.0", "1", "TRUE", "true", "u\u0308", ""]
    write("id,a", *(f"{one},1.50" for one in ids))
    for name, wanted in [("id", ids), ("a", ["1.50"] * 10)]:
        assert main(["predict", "m", "t.csv", "--id", name]) == 0
        assert [row[name] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))] == wanted


def test_the_history_cannot_replace_the_checkpoint(capsys):
    assert main(["train", "moons", "--out", "m", "--history", "./m.checkpoint"]) == 2
    assert "checkpoint" in capsys.readouterr().err


def test_a_model_names_its_data_relative_to_itself(tmp_path):
    write("a,y", *PLAIN, path="project/data/t.csv")
    spec = {"data": {"target": "y", "source": tmp_path / "project/data/t.csv"}}
    ffn.save(model := fitted(spec), "project/m")
    assert tmp_path.name.encode() not in Path("project/m").read_bytes()
    wanted = ffn.evaluate(model)
    os.rename("project", "moved")
    assert_array_equal(list(ffn.evaluate(ffn.load("moved/m")).values()), list(wanted.values()))


def test_a_model_of_percentages_refuses_plain_numbers():
    model = model_of(write("a,y", "5%,0.5", "7.5%,1.5"))
    write("a,y", "0.25,0.5", "0.5,1.5")
    (settings,) = advice(lambda: ffn.encode(model, "t.csv"), "line 2: '0.25'.*lacks the sign '%'")
    assert first_input(with_settings(model, settings)) == [0.25, 0.5]
    with pytest.raises(ffn.DataError, match="lacks the sign"):
        fitted(model.spec, "t.csv")


def test_money_with_three_decimals_may_be_thousands():
    write("a;y", "950 €;1", "1.200 €;2", "- €;2")
    thousands, *_ = advice(model_of, "line 3: '1.200 €'.*two ways")
    assert first_input(model_of(changes=thousands)) == [950, 1200, 0]


@pytest.mark.parametrize("cells", [["1", "1-", "2", "2-"], ["2005-06", "2006-07", "2011-12"]])
def test_grades_and_seasons_are_categories(cells):
    model = model_of({"a": cells * 4, "y": np.arange(4 * len(cells)) / 8})
    assert model.encoding.names == tuple(f"a={cell}" for cell in cells)


def test_a_short_year_may_come_first():
    (settings,) = advice(lambda: model_of(dated("%y-%m-%d", DATES[4:9])), "can be read as")[:1]
    assert list(settings) == ["data.date_format"]
    assert first_input(model_of(date_format="%y-%m-%d")) == days(*DATES[4:9])


def test_periods_and_narrow_spaces_are_dates():
    months = pd.DataFrame({"a": pd.period_range("2020-01", periods=2, freq="M"), "y": [0.5, 1]})
    assert first_input(model_of(months), months) == days(date(2020, 1, 1), date(2020, 2, 1))
    assert first_input(model_of(dated("%m/%d/%Y 12:00\u202fAM"))) == days(*DATES)


def test_the_advice_on_encodings_keeps_the_euro():
    Path("t.csv").write_text("a,y\n€1.50,0.5\n€2.25,1.5\n", "cp1252")
    (settings,) = advice(model_of, "line 2: this is not utf-8")
    assert first_input(model_of(changes=settings)) == [1.5, 2.25]


def test_one_late_cell_settles_the_decimal_comma():
    write("a;y", *(f"1,{i + 100};{i}" for i in range(300)), "2,5;7")
    model = model_of()
    assert first_input(model)[-2:] == pytest.approx([1.399, 2.5])
    assert first_input(model, write("a", "1,5", "2,5")) == [1.5, 2.5]


def test_missing_codes_apply_to_targets_that_are_passed_apart():
    x, spec = {"a": [1, 2, 3, 4]}, {"data": {"missing": [-999, "NA"], "scale": "none"}}
    assert fitted(spec, x, ["p", "q", "NA", "p"]).classes == ("p", "q")
    assert fitted(spec, x, [1.5, -999, 2.5, 5]).encoding.targets.center == [3]
    with pytest.raises(ffn.DataError, match=r"amounts as text, such as '\$0.0'"):
        fitted(spec, {"a": VALUES}, [f"${value}" for value in VALUES])


def test_a_total_is_found_by_an_index_or_an_unread_column():
    rows = pd.DataFrame({"zone": ["n", "s"] * 20, "a": VALUES, "y": ["p", "q"] * 20})
    labelled = pd.concat([rows, pd.DataFrame({"zone": ["All"], "a": round(sum(VALUES)), "y": "p"})])
    indexed = labelled.drop(columns="zone").set_axis([*map(str, range(40)), "Total"])
    for frame in (labelled, indexed):
        frame.to_parquet("t.parquet")
        for source in (frame, "t.parquet"):
            with pytest.raises(ffn.DataError, match="row 41: this row holds the totals"):
                model_of(source, columns={"a": "number"}, other_columns="ignore")


@each_way
def test_totals_beside_averages_and_in_each_file(stream):
    write("a,y", *PLAIN, SUMS, f"{sum(VALUES) / 40},{sum(range(40)) / 320}")
    advice(lambda: model_of(stream=stream), "line 42: this row holds the totals")
    for name in "12":
        write("a,y", *PLAIN, SUMS, path=f"parts/{name}.csv")
    advice(lambda: model_of("parts", stream=stream), r"1\.csv, line 42: this row holds the totals")


def test_rows_that_only_resemble_totals_or_units_are_data():
    model = model_of(write("brand,a,y", *ZONED[:7], f"Total,{PLAIN[7]}", *ZONED[8:]))
    assert "brand=Total" in model.encoding.names
    with pytest.raises(ffn.DataError, match="'unknown' in column 'a'"):
        ffn.predict(model, write("brand,a", "n,unknown", "n,1", "s,2", "s,3"))
    model = model_of({"a": VALUES, "b": VALUES[::-1], "y": np.arange(40) / 8})
    assert len(ffn.predict(model, write("a,b", *["10,2"] * 5, "50,10"))) == 6


def test_prediction_does_not_skip_a_row_as_training_skipped_a_title():
    model = model_of(write("Survey", *PLAIN), header=["a", "y"], skip=1)
    assert first_input(model) == VALUES
    (settings,) = advice(lambda: ffn.encode(model, write(*PLAIN)), "line 1: data.skip would")
    assert first_input(with_settings(model, settings)) == VALUES


def test_sparks_folder_of_text_files():
    write("a,y", *PLAIN[:20], path="out/year=2020/part-0.csv")
    write("a,y", *PLAIN[20:], path="out/year=2021/_1.csv")
    Path("out/year=2021/part-1.csv").touch()
    write("done", path="out/_SUCCESS")
    assert_array_equal(ffn.encode(model_of("out"), "out").T, [VALUES, [2020] * 20 + [2021] * 20])


@pytest.mark.parametrize("heading", ["...1", "_c0"])
def test_an_index_under_a_made_up_heading(heading):
    rows = {heading: np.arange(40) * 7 % 40, "a": VALUES, "y": np.arange(40) / 8}
    assert model_of(rows).encoding.names == ("a",)


def test_rs_tables_of_text_and_of_one_row():
    model = model_of(
        write('"c" "y"', *(f'"{i}" "{"uv"[i % 2]}" "{"pq"[i % 2]}"' for i in range(20)))
    )
    assert ffn.encode(model, write('"c"', '"u"', '"v"')).tolist() == [[1, 0], [0, 1]]
    assert ffn.encode(model, write('"c","d"', '"1","v",3')).tolist() == [[0, 1]]


def test_what_is_no_table_is_named():
    with pytest.raises(ffn.DataError, match="is no table that jaxffn reads"):
        model_of(write('{"a": 1, "y": 2}', path="t.jsonl"))
    with pytest.raises(ffn.DataError, match="in place of an open file"):
        model_of(io.StringIO("a,y"))


def test_predictions_are_not_written_under_another_formats_name(capsys):
    ffn.save(model_of(write("a,y", *PLAIN)), "m")
    assert main(["predict", "m", "t.csv", "--out", "p.parquet"]) == 2
    assert "predictions are CSV" in capsys.readouterr().err
