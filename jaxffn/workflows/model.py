"""A trained network, with all that it needs to answer in the user's terms: a pure JAX function."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxffn.batch import Values
from jaxffn.data.encoding import Category, Encoding
from jaxffn.errors import DataError, SpecError
from jaxffn.network.heads import Head, Terms, estimates, head_of
from jaxffn.network.params import Params, count, unstack
from jaxffn.spec.loader import override
from jaxffn.spec.schema import Spec
from jaxffn.tables.table import Label, numbered
from jaxffn.text import html_table, listed, suggest
from jaxffn.workflows.intervals import Intervals
from jaxffn.workflows.summaries import score_rows
from jaxffn.workflows.terms import terms_of


class Snapshots(NamedTuple):
    """One network's params at some steps of its training, stacked on a leading axis."""

    steps: tuple[int, ...]
    params: Params


class HeldOut(NamedTuple):
    """The estimates for the rows that were held out, and where those lie among so many."""

    estimate: np.ndarray
    positions: np.ndarray
    rows: int


@dataclass(frozen=True)
class _Static:
    """All of a Model but its params. What only tells of its past plays no part in equality."""

    spec: Spec
    encoding: Encoding
    member_weights: tuple[float, ...] | None
    past: Mapping[str, Any] = field(compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A callable pytree whose leaves are its params, so `jit`, `grad` and optax take it whole.

    >>> x = ffn.arrays(model, rows)
    >>> slopes = jax.grad(lambda area: model(x | {"area": area}).sum())(x["area"])
    """

    spec: Spec
    """With every size settled."""
    params: Params
    """An ensemble's are stacked on a leading axis."""
    encoding: Encoding
    history: Mapping[str, list[float]] = field(default_factory=dict)
    """Columns of plain numbers, with a row for each epoch or validation (of each member)."""
    member_weights: tuple[float, ...] | None = None
    """An ensemble's shares of the answer, which add up to 1."""
    scores: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """On rows that were held out: `validation` and `test`, each with a `..._baseline`.

    An ensemble's also have a `..._standard_error` and, if it races one, a `..._linear` model's.
    """
    snapshots: Snapshots | None = None
    """What `train.snapshots` asked for; of an ensemble, its first member's."""
    intervals: Intervals | None = None
    """What `predict_interval` has learned from the held-out rows."""
    held_out: HeldOut | None = None

    def __call__(self, x: Mapping[str, ArrayLike] | ArrayLike) -> Array:
        """What `predict` gives for amounts, or `predict_proba` for classes, as a pure function.

        Args:
            x: A mapping as from `ffn.arrays`, whose arrays broadcast to one shape (...). Or,
                where no column holds categories, one array (..., columns). NaN is missing.

        Returns:
            Amounts in the target's units, (...) or (..., targets); or probabilities (..., classes).
        """
        shape, inputs = _network_inputs(self.encoding, x)
        answer = self.answer(estimates(self.spec, self.params, self.member_weights, inputs))
        return answer.reshape((*shape, *answer.shape[1:]))

    def answer(self, estimate: Values, terms: Terms | None = None) -> Values:
        """From the head's estimates to what a call gives."""
        answer = self.head.restored(estimate, terms or self.terms)
        return answer if self.classes else self.encoding.targets.shaped(answer, self.head.width)

    @cached_property
    def head(self) -> Head:
        return head_of(self.spec)

    @cached_property
    def terms(self) -> Terms:
        terms = terms_of(self.spec, self.encoding.targets)
        if self.spec.threshold and terms.threshold is None:
            raise SpecError(
                f"`threshold: {self.spec.threshold}` is chosen in training. Here, give a number."
            )
        return terms

    @property
    def threshold(self) -> float | None:
        """The least probability at which the positive class, or a label, is predicted."""
        return self.terms.threshold

    @property
    def out_of_fold(self) -> np.ndarray | None:
        """After `fit`, the held-out answer for each of its rows, as a call gives them.

        It is NaN for a row that was not held out, and None if none was. It is not saved.
        """
        if self.held_out is None:
            return None
        answers = self.answer(self.held_out.estimate)
        found = np.full((self.held_out.rows, *answers.shape[1:]), np.nan)
        found[self.held_out.positions] = answers
        return found

    @property
    def output_names(self) -> tuple[str, ...]:
        """Of a regression's answers."""
        names, width = self.encoding.targets.names, self.head.width
        return names if len(names) == width else tuple(f"y{i + 1}" for i in range(width))

    @property
    def classes(self) -> tuple[Label, ...] | None:
        return self.encoding.targets.classes

    @property
    def members(self) -> int | None:
        """The size of the ensemble, or None for one network."""
        return len(self.member_weights) if self.member_weights else None

    @property
    def description(self) -> str:
        size = f"{count(self.spec):,} parameters"
        size = f"{self.members} × {size}" if self.members else size
        widths = "-".join(map(str, self.spec.sizes))
        return f"{self.spec.name!r}: {self.spec.task}, {widths}, {size}"

    def __repr__(self) -> str:
        return f"<Model {self.description}>"

    def _repr_html_(self) -> str:
        about = [(f"Model {self.description}",)]
        if self.classes:
            about.append((f"classes: {', '.join(map(repr, self.classes))}",))
        scores = html_table(score_rows(self.scores), "scores") if self.scores else ""
        return html_table(about) + self.spec._repr_html_() + scores

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Params]], _Static]:
        past = {"history": self.history, "snapshots": self.snapshots}  # other params, other scores
        static = _Static(self.spec, self.encoding, self.member_weights, past)
        return [(jax.tree_util.GetAttrKey("params"), self.params)], static

    @classmethod
    def tree_unflatten(cls, static: _Static, children: list[Params]) -> Self:
        (params,) = children
        # Equal trees share compiled code, which would hand one model's past on to another.
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params))
        past = {} if traced else static.past
        return cls(
            static.spec, params, static.encoding, member_weights=static.member_weights, **past
        )


def _network_inputs(encoding: Encoding, x: Any) -> tuple[tuple[int, ...], Array]:
    """The shape of the rows, and those rows encoded as (rows, inputs)."""
    if not isinstance(x, Mapping):
        if isinstance(x, str | PathLike | None) or hasattr(x, "columns") or hasattr(x, "keys"):
            raise DataError("A Model takes arrays. For a table, pass ffn.arrays(model, rows).")
        x = jnp.asarray(x, float)
        names = _names_of(encoding, x.shape)
        if encoding.is_plain and names == tuple(encoding.columns):
            return x.shape[:-1], _encoded(encoding, x.reshape(-1, len(names)), [])
        x = {name: x[..., i] for i, name in enumerate(names)}
    for name in encoding.columns:
        if name not in x:
            raise DataError(f"x has no column {name!r}. {suggest(name, x)}")
    for column in encoding.category_columns:
        _check_codes(column, x[column.source])
    try:
        arrays = jnp.broadcast_arrays(*(jnp.asarray(x[name]) for name in encoding.columns))
    except (TypeError, ValueError) as error:
        raise DataError(f"x must hold arrays of numbers, as from ffn.arrays. {error}") from None
    shape = arrays[0].shape
    columns = {
        name: a.ravel().astype(float) for name, a in zip(encoding.columns, arrays, strict=True)
    }
    raw = [number.raw(jnp, columns, in_jax=True) for number in encoding.numbers]
    codes = [columns[column.source] for column in encoding.category_columns]
    numbers = jnp.stack(raw, 1) if raw else jnp.zeros((arrays[0].size, 0))
    return shape, _encoded(encoding, numbers, codes)


def _check_codes(column: Category, codes: Any) -> None:
    """Categories that are themselves numbers are easily passed in place of their codes."""
    count = len(column.categories)
    if not isinstance(codes, jax.core.Tracer) and not np.isin(codes, range(-1, count)).all():
        raise DataError(
            f"{column.source!r} takes codes from -1 to {count - 1}, as from ffn.arrays."
        )


def _names_of(encoding: Encoding, shape: tuple[int, ...]) -> tuple[str, ...]:
    """The columns of an array."""
    names = tuple(encoding.columns)
    if encoding.category_columns:
        name = encoding.category_columns[0].source
        raise DataError(f"{name!r} holds categories. Pass ffn.arrays(model, rows).")
    if encoding.array_width and not encoding.identity and shape[-1:] == (encoding.array_width,):
        return numbered(encoding.array_width)
    if shape[-1:] != (len(names),):
        raise DataError(f"Expected (..., {len(names)}) for {listed(names, 10)}, but got {shape}.")
    return names


def _encoded(encoding: Encoding, raw: Array, codes: list[Array]) -> Array:
    """`codes` are those of the columns of categories."""
    codes = codes + [column.codes(jnp, raw) for column in encoding.coded]
    if encoding.origin.any():
        raw = raw - encoding.origin[None]
    with jax.default_matmul_precision("highest"):
        numbers = encoding.scaled(jnp, raw, _ranks)
        return encoding.expanded(jnp, numbers, jnp.stack(codes, 1) if codes else None)


def _ranks(z: Array, knots: np.ndarray) -> Array:
    """Interpolation as a sum of ramps, which needs no search."""
    gaps = np.maximum(np.diff(knots), 1e-30)
    ramps = (z[:, :, None] - knots[None, :, :-1]) / gaps[None]
    return 2 * jnp.clip(ramps, 0, 1).mean(-1) - 1


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise SpecError(
            f"Expected a Model (from ffn.fit, build or load), but got {type(model).__name__}."
        )


def member(model: Model, index: int) -> Model:
    """One network of an ensemble, as an ordinary model. A single network is its own member 0."""
    check_model(model)
    if not 0 <= index < (model.members or 1):
        raise SpecError(
            f"There is no member {index}. The model has {model.members or 1}, numbered from 0."
        )
    if not model.members:
        return model
    own = [row for row, number in enumerate(model.history.get("member", ())) if number == index]
    names = [name for name in model.history if name not in ("member", "fold") and own]
    return Model(
        spec=override(model.spec, {"train.ensemble": None}),
        params=jax.device_put(unstack(model.params, index)),
        encoding=model.encoding,
        history={name: [model.history[name][row] for row in own] for name in names},
        snapshots=None if index else model.snapshots,
    )
