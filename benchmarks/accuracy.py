"""Scores the tuned recipes on a folder of tables: python -m benchmarks.accuracy FOLDER [--set ...]

The folder holds NAME.csv for each table, `index.csv` (name, task, target, train_rows) and
`peers.csv` (table, peer, error, log_loss, seconds). The first `train_rows` rows train and the rest
test. The error is the share of wrong labels, or the RMSE over the test target's standard deviation.
A score is the geometric mean of (error + 0.01) over the tables, divided by CatBoost's.
"""

import argparse
import logging
import time
from pathlib import Path

import numpy as np
import pandas as pd

import jaxffn as ffn
from jaxffn.spec.document import parse_setting
from jaxffn.spec.loader import recipe


def ours(task: str, target: str, train: pd.DataFrame, test: pd.DataFrame, changes: dict) -> dict:
    model = ffn.fit(recipe(task, {"data.target": target, **changes}), train)
    scores = ffn.evaluate(model, test)
    if task == "regression":
        return {"error": scores["rmse"] / test[target].std(ddof=0)}
    return {"error": 1 - scores["accuracy"], "log_loss": scores["log_loss"]}


def realmlp(task: str, target: str, train: pd.DataFrame, test: pd.DataFrame, _: dict) -> dict:
    """RealMLP-TD, for its time on the same cores. It needs pytabkit, and takes no gaps."""
    import pytabkit

    x = pd.concat([train, test]).drop(columns=target)
    numbers = list(x.select_dtypes("number"))
    x = x.fillna(train[numbers].median()).fillna("missing")
    x = x.astype({name: "category" for name in x if name not in numbers})
    rows, y, truth = x[len(train) :], train[target].to_numpy(), test[target].to_numpy()
    if task == "regression":
        values = pytabkit.RealMLP_TD_Regressor().fit(x[: len(train)], y).predict(rows)
        return {"error": np.sqrt(np.mean((values - truth) ** 2)) / truth.std()}
    labels = pytabkit.RealMLP_TD_Classifier().fit(x[: len(train)], y).predict(rows)
    return {"error": np.mean(labels != truth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--realmlp", action="store_true", help="run RealMLP-TD instead")
    arguments = parser.parse_args()
    logging.getLogger("jaxffn").setLevel(logging.ERROR)
    name, run = ("realmlp-td, here", realmlp) if arguments.realmlp else ("jaxffn", ours)
    changes, rows = dict(map(parse_setting, arguments.set)), []
    for entry in pd.read_csv(arguments.folder / "index.csv").itertuples():
        table = pd.read_csv(arguments.folder / f"{entry.name}.csv")
        start = time.perf_counter()
        parts = table[: entry.train_rows], table[entry.train_rows :]
        found = run(entry.task, entry.target, *parts, changes)
        rows.append({"table": entry.name, "peer": name, **found})
        rows[-1]["seconds"] = time.perf_counter() - start
        print(*(f"{v:.4f}" if isinstance(v, float) else v for v in rows[-1].values()), flush=True)

    results = pd.concat([pd.DataFrame(rows), pd.read_csv(arguments.folder / "peers.csv")])
    errors = results.pivot(index="table", columns="peer", values="error").dropna()
    score = np.exp(np.log(errors + 0.01).mean())
    summary = results.groupby("peer").agg(
        log_loss=("log_loss", "mean"),
        geometric_log_loss=("log_loss", lambda losses: np.exp(np.log(losses).mean())),
        seconds=("seconds", "sum"),
    )
    print(errors.round(4), summary.assign(score=score / score["catboost"]).round(3), sep="\n\n")


if __name__ == "__main__":
    main()
