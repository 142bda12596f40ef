"""A million-row CSV read, fitted and encoded, beside pandas and a ColumnTransformer."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxffn as ffn
from benchmarks.timing import Result, figures, interleaved
from jaxffn.tables.sources import Source
from jaxffn.workflows.dividing import divide, open_examples
from jaxffn.workflows.preparing import prepare, settle

ROWS = 1_000_000


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        _table().to_csv(path, index=False)
        calls = {"jaxffn": partial(_ours, path), "pandas and scikit-learn": partial(_theirs, path)}
        times = interleaved(calls)
    ratio = times["pandas and scikit-learn"] / times["jaxffn"]
    yield Result("a million-row CSV, read and encoded", figures(times, 1, "s"), ratio, 3)


def _table() -> pd.DataFrame:
    """Twelve numbers, three of them with gaps, four categories and a target."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(ROWS, 12)).round(4)).add_prefix("number")
    for name in list(table)[:3]:
        table.loc[random.random(ROWS) < 0.05, name] = np.nan
    for size in (2, 5, 12, 30):
        table[f"category{size}"] = random.choice([f"kind {i}" for i in range(size)], ROWS)
    return table.assign(target=random.choice(["no", "yes"], ROWS))


def _ours(path: Path) -> object:
    """All that `fit` does before its first step."""
    data = {"source": path, "target": "target"}
    spec = ffn.load_spec({"task": "classification", "data": data, "train": {"validation": 0}})
    with ExitStack() as stack:
        division = divide(spec, stack.enter_context(open_examples(spec, Source(None))), False)
        return prepare(stack, division, *settle(division.spec, division.training), None)


def _theirs(path: Path) -> object:
    table = pd.read_csv(path).drop(columns="target")
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = (numbers, list(table.select_dtypes("number")))
    return make_column_transformer(columns, remainder=OneHotEncoder()).fit_transform(table)
