"""Training in two stages, so that an ensemble's budget goes to the variants that earn it."""

from collections.abc import Generator, Sequence
from itertools import chain

import numpy as np

from jaxffn.training.devices import from_first_host
from jaxffn.training.driver import Custom, train
from jaxffn.workflows.members import Team, shares_of, survivors

LEAST_SHARE = 0.1
"""What a variant must earn on the first folds to go on."""


def race(
    teams: Sequence[Team], custom: Custom, devices: int | None, one_round: bool = False
) -> Generator[None, None, None]:
    """`driver.train` for the members of all the teams, within their budgets."""
    members = list(chain.from_iterable(team.members for team in teams))
    runs = list(chain.from_iterable(team.runs for team in teams))
    racing = [(team, _heats(team)) for team in teams if team.budget]
    for team, heats in racing:
        for i, run in enumerate(team.runs):
            run.benched = i % team.copies >= heats
    yield from train(members, runs, custom, devices, one_round)
    if not racing:
        return
    for team, heats in racing:
        for run, goes_on in zip(
            team.runs, from_first_host(_final(team, heats, custom)), strict=True
        ):
            run.benched, run.done = not goes_on, run.done or not goes_on
    yield
    yield from train(members, runs, custom, devices, one_round)


def share_done(team: Team) -> float:
    """Of the steps, as far as they are known. It never falls."""
    pairs = list(zip(team.members, team.runs, strict=True))
    if team.budget and not all(run.done for run in team.runs):
        most = np.clip(team.budget, _one_fold(team), _one_fold(team) * team.copies)
        return min(sum(run.step for run in team.runs) / float(most), 0.99)
    return sum(1 if run.done else run.step / member.plan.total for member, run in pairs) / len(
        pairs
    )


def _one_fold(team: Team) -> int:
    """The steps that it takes to train every variant once."""
    return sum(member.plan.total for member in team.members[:: team.copies])


def _heats(team: Team) -> int:
    """The folds that every variant trains on: about half of the budget, and one at least."""
    return int(np.clip(round(team.budget / 2 / _one_fold(team)), 1, team.copies))


def _final(team: Team, heats: int, custom: Custom) -> list[bool]:
    """For each member, whether the ensemble is to have it. Only the heats have a say."""
    trained, _ = survivors(team, custom)
    variants = np.array([one.variant for one in trained], int)
    steps = np.bincount(variants, [one.progress.records[-1, 0] for one in trained])
    if not trained:  # and `assemble` will say why
        return [not run.benched for run in team.runs]
    shares = np.bincount(variants, shares_of(team.problem, trained))
    chosen = shares >= min(LEAST_SHARE, shares.max())
    folds = heats + max(0, team.budget - steps.sum()) // (steps[chosen].sum() / heats)
    places = (divmod(i, team.copies) for i in range(len(team.members)))
    return [variant in np.flatnonzero(chosen) and fold < folds for variant, fold in places]
