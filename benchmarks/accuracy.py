"""Scores and times the tuned recipes beside boosted trees: python -m benchmarks.accuracy FOLDER...

A folder holds `index.csv` (name, task, target, train_rows) and a file for each table. The first
`train_rows` rows train and the rest test. Every learner has its defaults, and is timed from a frame
to its answers for the test rows. An amount's error is the RMSE over the test target's deviation.

Small tables are NAME.csv. A class's error is the share of wrong labels, and a table's ratio is our
(error + 0.01) over CatBoost's. Large tables are NAME.parquet. A class's error is 1 - AUC, and a
table's ratio is our error over the lower of CatBoost's and LightGBM's.

`lean` is how far the test's score (log-loss or RMSE) lies from the one that training recorded, in
that one's standard errors; above 0, training was too hopeful. `coverage` and `width` are of the 90%
intervals. The width is over that of conformal intervals of one width around CatBoost, calibrated on
its errors in five folds.
"""

import argparse
import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.model_selection import KFold

import jaxffn as ffn
from benchmarks.timing import Result, figures, table
from jaxffn.spec.document import parse_setting
from jaxffn.spec.loader import recipe


class Problem(NamedTuple):
    name: str
    task: str
    target: str
    train: pd.DataFrame
    test: pd.DataFrame
    is_large: bool


Learner = Callable[[Problem], np.ndarray]
"""Gives the test rows' amounts, or their probabilities for the classes in sorted order."""


def problems(folder: Path) -> Iterator[Problem]:
    for entry in pd.read_csv(folder / "index.csv").itertuples():
        path = folder / f"{entry.name}.parquet"
        rows = pd.read_parquet(path) if path.exists() else pd.read_csv(path.with_suffix(".csv"))
        parts = rows[: entry.train_rows], rows[entry.train_rows :]
        yield Problem(entry.name, entry.task, entry.target, *parts, is_large=path.exists())


def ours(changes: dict, models: list[ffn.Model], problem: Problem) -> np.ndarray:
    model = ffn.fit(recipe(problem.task, {"data.target": problem.target, **changes}), problem.train)
    models.append(model)
    if model.classes is None:
        return ffn.predict(model, problem.test)
    return ffn.predict_proba(model, problem.test)[:, np.argsort(model.classes)]


def trees(library: str, problem: Problem) -> np.ndarray:
    """They get text as categories, and a date as its number, month, day of the year and weekday."""
    x = pd.concat([problem.train, problem.test]).drop(columns=problem.target)
    for name in [name for name in x if pd.api.types.infer_dtype(x[name]).startswith("date")]:
        dates = pd.to_datetime(x[name]).dt
        x[f"{name}_month"], x[f"{name}_day"] = dates.month, dates.day_of_year
        x[f"{name}_weekday"], x[name] = dates.day_of_week, dates.as_unit("s").astype("int64")
    texts = list(x.select_dtypes(exclude=["number", "bool"]))
    x[texts] = x[texts].fillna("missing").astype("category")
    kind = "Regressor" if problem.task == "regression" else "Classifier"
    if library == "catboost":
        import catboost

        quiet = {"verbose": 0, "allow_writing_files": False}
        model = getattr(catboost, f"CatBoost{kind}")(cat_features=texts, **quiet)
    else:
        import lightgbm

        model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1)
    rows = len(problem.train)
    model.fit(x[:rows], problem.train[problem.target])
    return model.predict(x[rows:]) if kind == "Regressor" else model.predict_proba(x[rows:])


def measured(name: str, learner: Learner, problem: Problem) -> dict[str, float]:
    start = time.perf_counter()
    answers = learner(problem)
    found = {f"{name} s": time.perf_counter() - start}
    truth, classes = problem.test[problem.target], np.unique(problem.train[problem.target])
    if problem.task == "regression":
        return found | {name: metrics.root_mean_squared_error(truth, answers) / truth.std(ddof=0)}
    if problem.is_large:
        return found | {name: 1 - metrics.roc_auc_score(truth, answers[:, 1])}
    log_loss = metrics.log_loss(truth, answers, labels=classes)
    return found | {
        name: np.mean(classes[answers.argmax(1)] != truth),
        f"{name} log-loss": log_loss,
    }


def honesty(model: ffn.Model, problem: Problem, beside_catboost: bool) -> dict[str, float]:
    test, name = ffn.evaluate(model, problem.test), "log_loss" if model.classes else "rmse"
    recorded, error = (model.scores[k][name] for k in ("validation", "validation_standard_error"))
    found = {"lean": (test[name] - recorded) / error, "lean %": 100 * (test[name] / recorded - 1)}
    if not model.classes:
        found["coverage"] = test["coverage"]
        if beside_catboost:
            found["width"] = test["interval_width"] / catboost_width(problem)
    return found


def catboost_width(problem: Problem) -> float:
    errors = []
    for train, held in KFold(5, shuffle=True, random_state=0).split(problem.train):
        fold = problem._replace(train=problem.train.iloc[train], test=problem.train.iloc[held])
        errors += list(abs(trees("catboost", fold) - fold.test[problem.target]))
    return 2 * sorted(errors)[math.ceil(0.9 * (len(errors) + 1)) - 1]


def compared(problem: Problem, changes: dict, stored: pd.DataFrame | None) -> dict[str, float]:
    jax.clear_caches()
    models: list[ffn.Model] = []
    found = measured("jaxffn", partial(ours, changes, models), problem)
    if stored is None and not problem.is_large:
        found["compiled s"] = measured("again", partial(ours, changes, models), problem)["again s"]
    peers = ["catboost", "lightgbm"] if problem.is_large else ["catboost"]
    for peer in peers:
        if stored is None:
            found |= measured(peer, partial(trees, peer), problem)
        else:
            found[peer] = stored.error[problem.name, peer]
    found |= honesty(models[0], problem, beside_catboost=stored is None and not problem.is_large)
    slack = 0 if problem.is_large else 0.01
    return found | {"ratio": (found["jaxffn"] + slack) / (min(map(found.get, peers)) + slack)}


def scored(folder: Path, changes: dict, alone: bool) -> pd.DataFrame:
    stored = pd.read_csv(folder / "peers.csv", index_col=[0, 1]) if alone else None
    rows = {problem.name: compared(problem, changes, stored) for problem in problems(folder)}
    return pd.DataFrame(rows).T.sort_index(axis=1)


def report(results: pd.DataFrame) -> str:
    means = np.exp(np.log(results.drop(columns=["lean", "lean %"])).mean())
    lines = [results.round(4).to_string(), f"\nGeometric means\n{means.round(3).to_string()}\n"]
    for column in ("lean", "lean %"):
        values = results[column]
        lines.append(f"mean {column}: {values.mean():+.2f} ± {values.sem():.2f}")
    lines.append(f"mean coverage: {results.coverage.mean():.3f}\n")
    return "\n".join([*lines, table(_targets(means, results.ratio.max()))])


def _targets(means: pd.Series, worst: float) -> Iterator[Result]:
    size, error, time = ("large", 0.96, 0.8) if "lightgbm" in means else ("small", 0.91, 1)
    what = f"the recipe on {size} tables"
    yield Result(f"{what}, error", f"{worst:.3f} at worst", means.ratio, error, at_most=True)
    for column, name, target in (("jaxffn s", "time", time), ("compiled s", "once compiled", 0.6)):
        if column in means and "catboost s" in means:
            detail = figures({"jaxffn": means[column], "CatBoost": means["catboost s"]}, 1, "s")
            yield Result(
                f"{what}, {name}", detail, means[column] / means["catboost s"], target, True
            )


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folders", type=Path, nargs="+", metavar="FOLDER")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument(
        "--alone", action="store_true", help="take the trees' errors from the folder's peers.csv"
    )
    arguments = parser.parse_args()
    logging.getLogger("jaxffn").setLevel(logging.ERROR)
    changes = dict(map(parse_setting, arguments.set))
    for folder in arguments.folders:
        print(folder.name, report(scored(folder, changes, arguments.alone)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
