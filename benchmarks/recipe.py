"""A recipe's `predict` on a table of numbers and categories, beside CatBoost's."""

from collections.abc import Iterator

import catboost
import numpy as np
import pandas as pd

import jaxffn as ffn
from benchmarks.timing import Result, figures, per_unit, repeated

SIZES = (2, 5, 9, 40)  # of the columns of categories


def table(rows: int) -> pd.DataFrame:
    random = np.random.default_rng(rows)
    x, codes = random.normal(size=(rows, 10)), [random.integers(size, size=rows) for size in SIZES]
    score = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3] + sum(np.cos(code) for code in codes)
    frame = pd.DataFrame(x).add_prefix("number")
    for size, code in zip(SIZES, codes, strict=True):
        frame[f"category{size}"] = [f"kind {i}" for i in code]
    return frame.assign(y=np.where(score + random.normal(size=rows) > 1, "yes", "no"))


def measure() -> Iterator[Result]:
    x, frame = table(5000), table(128_000).drop(columns="y")
    model = ffn.fit(ffn.override(ffn.load_spec("tabular-classification"), {"data.target": "y"}), x)
    texts = [f"category{size}" for size in SIZES]
    trees = catboost.CatBoostClassifier(cat_features=texts, verbose=0, allow_writing_files=False)
    trees.fit(x.drop(columns="y"), x["y"])
    (row,) = frame[:1].to_dict("records")
    for what, ours, theirs, factor, unit, target in (
        ("one row as a mapping", row, list(row.values()), 1e6, "µs", 1),
        ("a frame of 128,000 rows", frame, frame, 1e3, "ms", 2),
    ):
        times = per_unit(
            {
                "jaxffn": repeated(lambda rows=ours: ffn.predict(model, rows)),
                "CatBoost": repeated(lambda rows=theirs: trees.predict(rows)),
            }
        )
        detail = f"{figures(times, factor, unit)}; {model.members} members"
        ratio = times["jaxffn"] / times["CatBoost"]
        yield Result(f"the recipe's predict, {what}", detail, ratio, target, at_most=True)
