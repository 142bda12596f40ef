"""What a picture shows: which of the model's outputs, on which rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxffn.errors import DataError, log, without_notices
from jaxffn.network.heads import Binary, Outcome, Softmax, with_class_weights
from jaxffn.spec.data import GATES
from jaxffn.tables.request import Request
from jaxffn.tables.sources import Rows, is_streamed
from jaxffn.tables.table import Label, Table
from jaxffn.workflows.blending import out_of_fold
from jaxffn.workflows.dividing import InMemory
from jaxffn.workflows.model import Model, check_model, member
from jaxffn.workflows.preparing import test_file
from jaxffn.workflows.scoring import examples_for, has_loss, outcome_of, scores

UNREADABLE = (DataError, OSError, ImportError)


class Output:
    """The class, or one of several amounts or labels."""

    def __init__(self, model: Model, index: int = 0) -> None:
        self.head, self.targets, self.index = model.head, model.encoding.targets, index
        self.terms = model.terms
        self.count = 1 if self.targets.task == "classification" else self.head.width
        if index not in range(self.count):
            raise DataError(f"`output` must be from 0 to {self.count - 1}, not {index!r}.")

    @property
    def name(self) -> str:
        names = self.targets.names
        if self.targets.task == "classification":
            return names[0] if len(names) == 1 else "class"
        if len(names) == self.count:
            return names[self.index]
        if self.targets.classes:
            return f"label {self.targets.classes[self.index]}"
        return f"output {self.index + 1}" if self.count > 1 else "y"

    @property
    def classes(self) -> Sequence[Label]:
        """Empty for an amount."""
        return ("no", "yes") if self.targets.task == "multilabel" else self.targets.classes or ()

    def predicted(self, estimate: np.ndarray) -> np.ndarray:
        """Amounts (rows,) in the target's units, or log probabilities (rows, classes)."""
        head = self.head
        if self.targets.task == "multilabel":  # one label is a choice between two classes
            head, estimate = Binary(head.spec), estimate[:, [self.index]]
        if isinstance(head, Binary | Softmax):
            return head.log_probabilities(estimate.astype(float))
        return head.restored(estimate, self.terms)[:, self.index]

    def leaning(self, estimate: np.ndarray) -> np.ndarray:
        """Log probabilities, shifted so that the largest is that of the class that is chosen."""
        log_p, threshold = self.predicted(estimate), self.terms.threshold
        if threshold is None:
            return log_p
        log_p = log_p - np.log(
            np.where(np.arange(2) == self.terms.positive, threshold, 1 - threshold)
        )
        return log_p - np.logaddexp.reduce(log_p, axis=1, keepdims=True)

    @property
    def is_sharp(self) -> bool:
        return self.head.spec.output_activation.name == "step"

    def actual(self, y: np.ndarray) -> np.ndarray:
        """(rows,) from encoded targets: amounts in the target's units, or class numbers."""
        y = y.reshape(len(y), -1)
        if self.classes:
            return y[:, self.index].astype(int)
        if not self.has_targets:
            return np.full(len(y), np.nan)
        return self.terms.restored(y)[:, self.index]

    @property
    def has_targets(self) -> bool:
        """Outputs of the user's own may stand for none."""
        return bool(self.classes) or self.count == self.targets.units


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows with their targets, and what can honestly be said of them."""

    model: Model
    table: Table
    kind: str
    """What follows the count in a caption, such as `test rows`."""
    out_of_fold: Outcome | None = None
    """For an ensemble, each row's answer from the members that did not train on it."""
    first_fold: Table | None = None
    """Those of them that its first member held out."""

    @cached_property
    def outcome(self) -> Outcome:
        return self.out_of_fold or outcome_of(self.model, self.table)

    @cached_property
    def y(self) -> np.ndarray:
        return self.model.encoding.targets.encode(self.table)

    def __str__(self) -> str:
        return f"{len(self.table):,} {self.kind}"

    def scores(self) -> dict[str, float]:
        return scores(self.model.spec, self.model.encoding.targets, self.outcome)

    def at_most(self, count: int) -> "Sample":
        if len(self.table) <= count:
            return self
        rows = np.sort(np.random.default_rng(0).choice(len(self.table), count, replace=False))
        return Sample(self.model, self.table.take(rows), f"of the {self}")


def sample_of(model: Model, x: Rows | None, y: Rows | None) -> Sample:
    """The rows that were given, or else the spec's own."""
    table = examples_for(model, x, y)
    if not model.history:
        return Sample(model, table, "rows")
    if x is None:
        return Sample(model, table, "rows of the spec's data, training rows included")
    return Sample(model, table, "given rows, which may include training rows")


def sample_if_any(model: Model, x: Rows | None, y: Rows | None) -> Sample | None:
    """For pictures that can do without rows. Rows that were given must be right, though."""
    check_model(model)
    if x is not None or y is not None:
        return sample_of(model, x, y)
    data = model.spec.data
    if (
        not data
        and model.spec.name in GATES
        and model.spec.sizes[0] == 2
        and model.classes == (0, 1)
    ):
        return Sample(model, examples_for(model, model.spec.name), "rows of its truth table")
    if not (data and data.source):
        return None
    try:
        if not is_streamed(data.source, Request(data), data.stream):
            return sample_of(model, None, None)
        reason = "It is streamed."
    except UNREADABLE as error:
        reason = str(error)
    log.warning("Drawing without the spec's data; pass rows (--data FILE) to use them. %s", reason)
    return None


def scored_sample(model: Model, x: Rows | None, y: Rows | None) -> Sample:
    """The rows that were given; or of the spec's own, those that were held out, if any were."""
    sample = sample_of(model, x, y)
    return (held_out(sample) or sample) if x is None else sample


def held_out(sample: Sample) -> Sample | None:
    """The part of the training data that `fit` held out, if `sample` is that data.

    A model stores no rows, and files change. So the split is made again, and is believed only
    if it gives the very scores that `fit` recorded.
    """
    model = sample.model
    with without_notices(), suppress(*UNREADABLE):
        for kind, rows_of in (("test", _test_rows), ("validation", _validation_rows)):
            part = rows_of(model, sample.table) if kind in model.scores else None
            if part and _scores_as_recorded(part, kind):
                return part
    return None


def _scores_as_recorded(sample: Sample, kind: str) -> bool:
    model = sample.model
    if kind == "validation" and (model.members or model.spec.has_backtest):
        return _loss_as_recorded(model, sample.first_fold or sample.table)
    found, recorded = sample.scores(), model.scores[kind]
    names = [name for name in ("log_loss", "rmse", "mae") if name in recorded]
    names = names or [name for name in ("loss",) if name in recorded]
    return bool(names) and all(
        np.isclose(found.get(n, np.nan), recorded[n], rtol=1e-4, atol=0) for n in names
    )


def _loss_as_recorded(model: Model, table: Table) -> bool:
    """Where the scores are of other weights than those kept, the first member's history tells."""
    first = member(model, 0)
    if not has_loss(model.spec):
        return False
    estimate, y, weight, losses = outcome_of(first, table)
    weight = with_class_weights(model.spec, y, weight, estimate.shape)
    if losses is None:
        loss = first.head.loss(estimate, first.head.as_trained(y), weight)
    else:
        loss = np.average(losses, weights=weight)
    return bool(np.isclose(first.history.get("validation_loss", []), loss, 2e-4, 1e-7).any())


def _test_rows(model: Model, table: Table) -> Sample | None:
    rows = InMemory(model.spec, table, np.arange(len(table)), own_validation=False).test
    tested = table.take(rows) if len(rows) else test_file(model.spec, model.encoding)
    return Sample(model, tested, "test rows") if tested else None


def _validation_rows(model: Model, table: Table) -> Sample | None:
    spec = model.spec
    if isinstance(spec.train.validation, str):
        return Sample(model, examples_for(model, spec.train.validation), "validation rows")
    splits = InMemory(spec, table, np.arange(len(table)), own_validation=False).splits
    if len(splits) == 1:
        held = splits[0].held_out
        return Sample(model, table.take(held), "validation rows") if len(held) else None
    if "member" not in model.history:
        return None
    outcomes, folds = [], _folds(model)
    if folds.max() >= len(splits):  # these are fewer rows or groups than it was trained on
        return None
    for i, fold in enumerate(folds.tolist()):
        outcomes.append(outcome_of(member(model, i), table.take(splits[fold].held_out)))
    held = np.concatenate([splits[fold].held_out for fold in np.unique(folds)])
    blend = out_of_fold(model.head, outcomes, folds, np.array(model.member_weights))
    kind = (
        "rows, each answered by the members that did not train on it, at the epoch it helped pick"
    )
    return Sample(model, table.take(held), kind, blend, table.take(splits[folds[0]].held_out))


def _folds(model: Model) -> np.ndarray:
    """The one that each member was validated on. Only under a budget must the history say."""
    members, ensemble = np.array(model.history["member"]), model.spec.train.ensemble
    folds = model.history.get("fold", members % (ensemble.folds if ensemble else 1))
    return np.array(folds, int)[np.unique(members, return_index=True)[1]]
