"""Frames, arrays, Parquet, folders, URLs and chunks."""

from datetime import date, datetime
from decimal import Decimal

import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from plain import cells_of, chunks_of, rows_of, table_of
from pyarrow import parquet

from jaxffn.errors import DataError
from jaxffn.spec.data import FileFormat
from jaxffn.tables import request as limits

GIVEN = {"a": [1.5, float("nan"), -999.0], "b": [" x", None, "NA"], "c": [2**53 + 1, 2, 3]}
READ = {"a": [1.5, None, None], "b": ["x", None, "NA"], "c": [2**53 + 1, 2, 3]}


def read(source, **options):
    return cells_of(table_of(source, **options))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(limits, "CHUNK_BYTES", 2000)


@pytest.mark.parametrize(
    "make",
    [
        dict,
        pa.table,
        pa.record_batch,
        pl.DataFrame,
        pl.LazyFrame,
        lambda given: pl.DataFrame(given).cast({"b": pl.Categorical}),
        lambda given: pd.DataFrame(given, index=[7, 8, 9]),
        lambda given: pd.DataFrame(given).astype({"a": "Float32", "b": "category", "c": "Int64"}),
        lambda given: pd.DataFrame(given, dtype=object),
        lambda given: pa.table(given).to_pylist(),
        lambda given: [pa.table(given)[:1], pa.table(given)[1:].to_pydict()],
    ],
)
def test_tables_in_memory_agree(make):
    assert read(make(GIVEN), format=FileFormat(missing=[-999], separator=";")) == READ


def test_one_row():
    assert read({"A": 1, "b": "x"}, names=["a"]) == {"a": [1], "b": ["x"]}
    row = pd.DataFrame({"a": [1.5], "b": ["x"]}).iloc[0]
    assert read(row, names=["a"]) == {"a": [1.5], "b": ["x"]}


def test_arrays():
    expected = {"x1": [1.5, None], "x2": ["a", "b"]}
    rows = [[1.5, "a"], [float("nan"), "b"]]
    assert read(rows) == read(np.array(rows)) == read(np.array(rows, object)) == expected
    assert read(np.ma.masked_equal([[1, 2]], 2)) == {"x1": [1], "x2": [None]}
    assert read(np.array([[1, 2]], ">u2")) == {"x1": [1], "x2": [2]}
    assert table_of(np.ones((2, 1), np.float32)).columns["x1"].values.dtype == np.float32


def test_unusual_types():
    frame = pd.DataFrame(
        {
            0: [1, "x", None, "y"],
            "grade": pd.Categorical([1, 2, 1, None]),
            "huge": np.array([2**64 - 1, 1, 1, 1], np.uint64),
            "money": [Decimal("1.10")] * 4,
            "day": [date(2024, 1, 31)] * 4,
            "zoned": pd.to_datetime(["2024-01-31 01:00+01:00"] * 4),
            "wait": pd.to_timedelta([1.5] * 4, "s"),
        }
    )
    table = table_of(frame)
    day = datetime(2024, 1, 31)
    assert list(rows_of(table)[0].values()) == ["1", 1, str(2**64 - 1), 1.1, day, day, 1.5]
    assert table.names[0] == "0"
    assert read(frame, kinds={"grade": "category"})["grade"] == [1, 2, 1, None]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": [1, 2], "b": [1]}, "'b' has 1 rows"),
        ({"a": [1, 2], "b": 1}, "'b' must be a list"),
        (pd.DataFrame({"a": [[1], [2]]}), "'a' holds list.*data.exclude"),
        (pd.DataFrame({"a": [1, 2, 3, "oops"]}), "the data frame, row 4: 'oops'"),
        (np.zeros((2, 2, 2)), "shape"),
        ([[1, 2], [3]], "differ in length"),
        ([{"a": 1}, 2], "row 2"),
        (None, "Expected a table"),
        (iter([]), "no batches"),
        ([{"a": [1]}, {"b": [1]}], "batch 2 has no column 'a'"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(DataError, match=message):
        table_of(source)


def test_take_keeps_the_places():
    table = table_of(pd.DataFrame({"a": range(5)})).take(np.array([4, 2, 0]))
    table = table.take(np.array([1]))
    assert (cells_of(table)["a"], table.where(0)) == ([2], "the data frame, row 3")


def test_array_files(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2]])
    np.savez(tmp_path / "a.npz", features=[[1, 2]], y=["cat"])
    np.save(tmp_path / "pickle.npy", np.array([[{}]]))
    assert read(tmp_path / "a.npy") == {"x1": [1], "x2": [2]}
    assert read(tmp_path / "a.npz") == {"x1": [1], "x2": [2], "y": ["cat"]}
    with pytest.raises(DataError, match="pickled objects are never loaded"):
        read(tmp_path / "pickle.npy")


def test_parquet(tmp_path):
    pd.DataFrame(GIVEN, index=[7, 9, 8]).to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet", format=FileFormat(missing=[-999])) == READ
    parquet.write_to_dataset(pa.table({"a": [1, 2], "k": ["x y", "z"]}), tmp_path / "parts", ["k"])
    assert read(tmp_path / "parts") == {"a": [1, 2], "k": ["x y", "z"]}
    assert read(tmp_path / "parts", names=["k"], only=True) == {"k": ["x y", "z"]}


def test_parquet_with_damaged_text(tmp_path):
    parquet.write_table(pa.table({"a": ["word"]}), path := tmp_path / "t.pq", compression="none")
    path.write_bytes(path.read_bytes().replace(b"word", b"w\xe1rd"))
    with pytest.raises(DataError, match="cannot be read"):
        read(path)


def test_a_late_word_is_found_among_decimal_commas(tmp_path, small_chunks):
    (path := tmp_path / "t.csv").write_text("a;b\n" + "1,5;x\n" * 900 + "word;x\n2,5;x\n")
    with pytest.raises(DataError, match="line 902: 'word'"):
        read(path)
    assert read(path, format=FileFormat(missing="word"))["a"] == [1.5] * 900 + [None, 2.5]


def test_a_folder_is_typed_as_a_whole(tmp_path):
    (tmp_path / "1.csv").write_text("a,b,c\n1,,5\n")
    (tmp_path / "2.csv").write_text("C;B;A\n007;x;2.5\n")
    for other in ("_SUCCESS", "README.txt", ".hidden.csv"):
        (tmp_path / other).write_text("no table")
    table = table_of(tmp_path)
    assert cells_of(table) == {"a": [1, 2.5], "b": [None, "x"], "c": ["5", "007"]}
    assert table.where(1).endswith("2.csv, line 2")


def test_urls_keep_their_secrets():
    system = fsspec.filesystem("memory")
    system.pipe("/reading/t.csv", b"a\n1\n")
    table = table_of("memory://me:secret@reading/t.csv?token=secret")
    assert table.where(0) == "memory://reading/t.csv, line 2"
    assert read("memory://reading") == {"a": [1]}
    system.rm("/reading", recursive=True)


@pytest.mark.parametrize("hosts", [1, 3, 7])
@pytest.mark.parametrize("form", ["t.csv", "t.parquet", "t.npy", "folder", "frame"])
def test_hosts_share_all_rows_once(tmp_path, small_chunks, form, hosts):
    frame, source = pd.DataFrame({"x1": range(1001)}), tmp_path / form
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=300)
    np.save(tmp_path / "t.npy", frame.to_numpy())
    (tmp_path / "folder").mkdir()
    for part in range(4):
        frame[300 * part : 300 * (part + 1)].to_parquet(tmp_path / "folder" / f"{part}.parquet")
    rows = []
    for host in range(hosts):
        chunks = list(chunks_of(frame if form == "frame" else source, share=(host, hosts)))
        assert 0 < max(map(len, chunks)) < 600
        rows += [row for chunk in chunks for row in cells_of(chunk)["x1"]]
        if form != "folder":
            place = cells_of(chunks[-1])["x1"][0] + 1 + (form == "t.csv")
            assert chunks[-1].where(0).endswith(f" {place}")
    assert (sorted(rows) if hosts > 1 else rows) == list(range(1001))


def test_all_chunks_settle_the_kinds(tmp_path, small_chunks):
    path = tmp_path / "t.csv"
    path.write_text("a,b,c\n" + "1,1.0,\n" * 600 + "2.5,x,y\n" * 700)
    first, *_, last = chunks_of(path)
    assert rows_of(first)[0] == {"a": 1, "b": "1.0", "c": None}
    assert rows_of(last)[-1] == {"a": 2.5, "b": "x", "c": "y"}
    path.write_text("a,b\n" + "1,x\n" * 600 + "word,x\n")
    with pytest.raises(DataError, match="line 602: 'word' in column 'a'"):
        chunks_of(path)


def test_an_iterable_is_not_shared_out():
    assert [len(chunk) for chunk in chunks_of(iter([{"a": [1, 2]}]), share=(1, 2))] == [2]


def test_a_header_alone_is_an_empty_table(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b\n")
    assert read(path, kinds={"b": "category"}) == {"a": [], "b": []}
    assert [(len(chunk), len(chunk.columns)) for chunk in chunks_of(path)] == [(0, 2)]
