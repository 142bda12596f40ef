"""Whole processes: the command line beside a pandas and scikit-learn script."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.timing import Result, figures, interleaved
from jaxffn.tables.datasets import PENGUINS

SCRIPT = """
import sys
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

x = pd.read_csv(sys.argv[1])
y = x.pop("species")
numbers = list(x.select_dtypes("number"))
columns = make_column_transformer(
    (make_pipeline(SimpleImputer(), StandardScaler()), numbers), remainder=OneHotEncoder()
)
model = make_pipeline(columns, MLPClassifier((32, 16), batch_size=32, learning_rate_init=0.01))
x, held_x, y, held_y = train_test_split(x, y, test_size=0.2, stratify=y, random_state=0)
print(model.fit(x, y).score(held_x, held_y))
"""


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:

        def python(*arguments: str, cache: str = "kept") -> None:
            home = os.path.join(folder, cache)
            if cache == "fresh":
                shutil.rmtree(home, ignore_errors=True)
            environment = os.environ | {"XDG_CACHE_HOME": home}
            command = [sys.executable, *arguments]
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)

        jaxffn = partial(python, "-m", "jaxffn")
        jaxffn("train", "penguins")
        times = interleaved(
            {
                "first run": partial(jaxffn, "train", "penguins", cache="fresh"),
                "run again": partial(jaxffn, "train", "penguins"),
                "script": partial(python, "-c", SCRIPT, str(PENGUINS)),
                "check": partial(jaxffn, "check", "penguins"),
                "--help": partial(jaxffn, "--help"),
                "import jax": partial(python, "-c", "import jax"),
            }
        )
    for what, ours, theirs, target in (
        ("jaxffn train penguins", "first run", "script", 1.6),
        ("jaxffn train penguins, again", "run again", "script", 1),
        ("jaxffn check", "check", "import jax", 1),
        ("jaxffn --help", "--help", "import jax", 1),
    ):
        detail = figures({name: times[name] for name in (ours, theirs)}, 1, "s")
        yield Result(what, detail, times[ours] / times[theirs], target, at_most=True)
