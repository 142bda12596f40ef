"""Training in two stages, so that an ensemble's budget goes to the variants that earn it."""

from collections.abc import Generator, Sequence
from itertools import chain

import numpy as np
import optax

from jaxffn.errors import log
from jaxffn.training.devices import from_first_host
from jaxffn.training.driver import train
from jaxffn.workflows.blending import shares_of
from jaxffn.workflows.members import Team, survivors

LEAST_SHARE = 0.09
"""What a variant must earn on the first folds to go on."""


def race(
    teams: Sequence[Team],
    own: optax.GradientTransformation | None,
    devices: int | None,
    one_round: bool = False,
) -> Generator[None, None, None]:
    """`driver.train` for the members of all the teams, within their budgets."""
    members = list(chain.from_iterable(team.members for team in teams))
    runs = list(chain.from_iterable(team.runs for team in teams))
    racing = [(team, _heats(team)) for team in teams if team.budget]
    for team, heats in racing:
        for i, run in enumerate(team.runs):
            run.benched = i % team.copies >= heats
    yield from train(members, runs, own, devices, one_round)
    if not racing:
        return
    for team, heats in racing:
        final = from_first_host(_final(team, heats))
        for run, goes_on in zip(team.runs, final, strict=True):
            run.benched, run.done = not goes_on, run.done or not goes_on
    yield
    yield from train(members, runs, own, devices, one_round)


def share_done(team: Team) -> float:
    """Of the steps that the run may take."""
    if all(run.done for run in team.runs):
        return 1.0
    planned = sum(member.plan.total for member in team.members)
    begun = [(member, run) for member, run in zip(team.members, team.runs, strict=True) if run.step]
    spent = sum(member.plan.total if run.done else run.step for member, run in begun)
    return min(spent / min(planned, max(team.budget or planned, _steps(team).sum())), 0.999)


def _steps(team: Team) -> np.ndarray:
    """Those planned for one member of each variant."""
    return np.array([member.plan.total for member in team.members[:: team.copies]])


def _heats(team: Team) -> int:
    """The folds that every variant trains on: about half of the budget, and one at least."""
    return int(np.clip(round(team.budget / 2 / _steps(team).sum()), 1, team.copies))


def _final(team: Team, heats: int) -> list[bool]:
    """For each member, whether the ensemble is to have it. Only the heats have a say."""
    trained, failures = survivors(team)
    if not trained:  # and `assemble` will say why
        return [not run.benched for run in team.runs]
    steps, variants = _steps(team), [one.variant for one in trained]
    if len(set(variants)) < len(steps):
        log.warning("Left out %d variant(s). %s", len(steps) - len(set(variants)), failures[0])
    shares = np.bincount(variants, shares_of(team.problem, trained), len(steps))
    chosen = shares >= min(LEAST_SHARE, shares.max())
    folds = heats + max(0, team.budget - heats * steps.sum()) // steps[chosen].sum()
    if round(team.budget / steps.sum()) >= team.copies:  # so that every row is held out
        folds = team.copies
    return np.outer(chosen, np.arange(team.copies) < folds).ravel().tolist()
