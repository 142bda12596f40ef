"""One network that the real driver trains, an epoch at a time, for as long as it is asked to."""

from contextlib import ExitStack
from dataclasses import replace

import jax
import numpy as np

from jaxffn.errors import DivergenceError
from jaxffn.network.params import Params
from jaxffn.spec.loader import override
from jaxffn.spec.schema import Spec
from jaxffn.tables.table import Table
from jaxffn.training.driver import train
from jaxffn.workflows.dividing import InMemory, with_task
from jaxffn.workflows.members import BLOWN_UP, team_of
from jaxffn.workflows.model import Model
from jaxffn.workflows.preparing import Problem, prepare, settle

MOST_EPOCHS = 100_000


def problem_of(spec: Spec, table: Table) -> Problem:
    """As `fit` would prepare it, for a run that pauses before its first step and hardly ends."""
    spec = override(
        spec, {"train.epochs": MOST_EPOCHS, "train.max_steps": 2**30, "train.snapshots": 1}
    )
    division = InMemory(with_task(spec, table), table, np.arange(len(table)), own_validation=False)
    return prepare(ExitStack(), division, *settle(division.spec, division.training), None)


class Run:
    def __init__(self, problem: Problem, start: Params | None = None) -> None:
        (member,), (self._progress,) = team_of(problem)[1:]
        # A drawn start is given too, so that all runs of one shape share their compiled code.
        self._member = replace(member, given=start or member.start)
        self.problem = problem
        self._calls = train([self._member], [self._progress], None, None, one_round=True)
        next(self._calls)

    @property
    def epochs(self) -> int:
        return self._progress.step // self._member.plan.epoch

    @property
    def steps(self) -> int:
        return self._progress.step

    @property
    def is_over(self) -> bool:
        return self._progress.done

    @property
    def losses(self) -> np.ndarray:
        """(epochs, 2): on the training rows, and on those that are held out."""
        records = self._progress.records
        self._progress.log[:] = [records]  # the driver counts through them at each call
        return records[:, 1:3]

    @property
    def model(self) -> Model:
        assert self._progress.runs
        params = jax.tree.map(lambda leaf: np.asarray(leaf)[0], self._progress.runs.latest)
        return Model(self.problem.spec, params, self.problem.encoding)

    def advance(self) -> None:
        """To the end of the epoch, or through a fifth of a second of it."""
        next(self._calls, None)
        log = self._progress.log
        if log and len(log[-1]) and not log[-1][-1, 1] <= BLOWN_UP**2:
            raise DivergenceError("Training diverged. Lower the learning rate, or press Reset.")
