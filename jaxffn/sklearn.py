"""scikit-learn estimators, and the import of scikit-learn's own networks."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from jaxffn.errors import DataError, SpecError, require
from jaxffn.spec.loader import SpecSource, load_spec, override, recipe
from jaxffn.spec.schema import Spec, Task
from jaxffn.tables.table import canonical, numbered
from jaxffn.workflows.fitting import fit
from jaxffn.workflows.model import Model
from jaxffn.workflows.predicting import predict, predict_interval, predict_proba
from jaxffn.workflows.preparing import build

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.neural_network import MLPClassifier, MLPRegressor  # noqa: E402
from sklearn.utils import multiclass, validation  # noqa: E402

__all__ = ["FFNClassifier", "FFNRegressor", "from_sklearn"]

_FIELDS = {
    "activation": "hidden.*.activation",
    "dropout": "hidden.*.dropout",
    "learning_rate": "train.optimizer.learning_rate",
    "epochs": "train.epochs",
    "batch_size": "train.batch_size",
}


class _Estimator(BaseEstimator):  # type: ignore[misc]
    model_: Model

    def __init__(
        self,
        spec: SpecSource | None = None,
        *,
        hidden: Sequence[int | Mapping[str, Any]] | int | None = None,
        activation: str | Mapping[str, Any] | None = None,
        dropout: float | None = None,
        l2: float | None = None,
        learning_rate: float | None = None,
        epochs: int | None = None,
        batch_size: int | str | None = None,
        overrides: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.spec = spec
        self.hidden = hidden
        self.activation = activation
        self.dropout = dropout
        self.l2 = l2
        self.learning_rate = learning_rate
        self.epochs = epochs
        self.batch_size = batch_size
        self.overrides = overrides
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.spec is None or load_spec(self.spec).data is not None
        return tags

    def _fit(self, task: Task, rows: Any, y: np.ndarray, sample_weight: Any) -> None:
        weight = validation._check_sample_weight(sample_weight, y, ensure_non_negative=True)
        spec = self._spec(task)
        if self.spec is None and not isinstance(spec.train.validation, str):
            spec = _for_few_rows(spec, y[weight > 0])
        self.model_ = fit(spec, rows, y, sample_weight=None if sample_weight is None else weight)

    def _spec(self, task: Task) -> Spec:
        spec = recipe(task, {}) if self.spec is None else load_spec(self.spec)
        stated = spec.implied_task
        if stated and (stated == "regression") != (task == "regression"):
            raise SpecError(f"{type(self).__name__} cannot train a spec for {stated}.")
        changes: dict[str, Any] = {"task": task}
        if self.hidden is not None:
            changes["hidden"] = _resized(spec, self.hidden)
        settings = {key: getattr(self, name) for name, key in _FIELDS.items()}
        changes |= {key: value for key, value in settings.items() if value is not None}
        if self.l2 is not None:
            changes |= {"hidden.*.l2": self.l2, "output.l2": self.l2}
        if self.epochs is not None:
            changes |= dict.fromkeys(("train.steps", "train.min_steps", "train.max_steps"))
        if isinstance(self.random_state, np.random.RandomState):
            changes["train.seed"] = self.random_state.randint(2**31)
        elif self.random_state is not None:
            changes["train.seed"] = self.random_state
        return override(spec, changes | dict(self.overrides or {}))

    def _rows(self, X: Any, *, reset: bool) -> Any:
        """`X` as the model takes it. Columns count by their place, as scikit-learn has it."""
        if not reset:
            validation.check_is_fitted(self, "model_")
        framed = hasattr(X, "columns")
        rows = X if framed else _array(X, self)
        # scikit-learn 1.7 finds no names in a frame of Polars 2.
        described = X.head(0).to_arrow() if framed and hasattr(type(X), "to_arrow") else rows
        validation.validate_data(self, described, reset=reset, skip_check_array=True)
        named = hasattr(self, "feature_names_in_")
        if framed and named and all(isinstance(name, str) for name in X.columns):
            return X.reset_index(drop=True) if hasattr(X, "index") else X  # an index is no feature
        names = self.feature_names_in_ if named else numbered(self.n_features_in_)
        if framed:
            columns = (X.iloc[:, i] if hasattr(X, "iloc") else X[:, i] for i in range(len(names)))
            return dict(zip(names, columns, strict=True))
        trained_on_table = not reset and self.model_.encoding.array_width is None
        if trained_on_table or rows.dtype.kind in "OU":
            return dict(zip(names, rows.T, strict=True))
        return rows

    def _targets(self, y: Any, dtype: type | None) -> np.ndarray:
        if y is None:
            name = type(self).__name__
            raise DataError(f"{name} requires y to be passed, but the target y is None.")
        y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
        return validation.check_array(y, ensure_2d=False, dtype=dtype, input_name="y")


class FFNClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A network for classes, or for several labels if `y` is a matrix of 0 and 1.

    `spec` is the tuned recipe if left out, and a setting left at None keeps the spec's value.
    `overrides` changes any other field, as in `{"train.class_weight": "balanced"}`.
    After `fit`, `model_` is the trained Model.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, y = self._rows(X, reset=True), self._targets(y, None)
        multiclass.check_classification_targets(y)
        if y.ndim == 2 and y.shape[1] > 1:
            self._fit("multilabel", rows, y, sample_weight)
            self.classes_ = self._order = np.arange(y.shape[1])
            return self
        y = validation.column_or_1d(y, warn=True)
        classes = np.unique(y)
        if len({canonical(label) for label in classes.tolist()} - {""}) < len(classes):
            raise DataError(
                f"Some of the classes {classes[:20].tolist()} are blank, or the same but for "
                "spaces or the way a number is written. Give each class one spelling."
            )
        self._fit("classification", rows, y, sample_weight)
        # The model sorts its labels without their spaces, and scikit-learn with them.
        targets, self.classes_ = self.model_.encoding.targets, classes
        self._order = np.array([targets.class_number(label) for label in classes.tolist()])
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`."""
        rows = self._rows(X, reset=False)
        return predict_proba(self.model_, rows).take(self._order, axis=1)

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X, reset=False)
        model = self.model_
        if model.spec.task == "multilabel":
            return predict(model, rows)
        chances = predict_proba(model, rows)
        if model.threshold is None:
            return self.classes_[chances.take(self._order, axis=1).argmax(axis=1)]
        is_positive = chances[:, model.terms.positive] >= model.threshold
        place = int(np.argmax(self._order == model.terms.positive))
        return self.classes_[np.where(is_positive, place, 1 - place)]


class FFNRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A network for one amount or several. Its settings are those of FFNClassifier."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, y = self._rows(X, reset=True), self._targets(y, np.float64)
        self._fit("regression", rows, y, sample_weight)
        return self

    def predict(self, X: Any) -> np.ndarray:
        rows = self._rows(X, reset=False)
        return predict(self.model_, rows)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The low and the high ends, as from `ffn.predict_interval`."""
        rows = self._rows(X, reset=False)
        return predict_interval(self.model_, rows, coverage)


def _array(X: Any, estimator: _Estimator) -> np.ndarray:
    """Numbers, unless there is text. Missing and infinite values are the model's to judge."""
    options = {"ensure_all_finite": False, "estimator": estimator, "input_name": "X"}
    array = validation.check_array(X, dtype=None, **options)
    if array.dtype == object and not any(isinstance(cell, str) for cell in array.flat):
        return array.astype(np.float64)
    return np.asarray(array)


def _resized(spec: Spec, hidden: Any) -> list[Any]:
    """Layers given as sizes take the other settings of the spec's, the last one repeating."""
    layers = [
        layer.model_dump(mode="json", exclude_unset=True, exclude={"weights"})
        for layer in spec.hidden
    ] or [{}]
    return [
        layers[min(i, len(layers) - 1)] | {"units": size} if isinstance(size, Integral) else size
        for i, size in enumerate([hidden] if np.isscalar(hidden) else hidden)
    ]


def _for_few_rows(spec: Spec, y: np.ndarray) -> Spec:
    """The recipe without validation, if there are too few rows to give each fold one."""
    spare = len(y)
    if spec.task == "classification":  # a class's only row is never held out
        counts = np.unique(y, return_counts=True)[1]
        spare = int(counts[counts > 1].sum())
    share = float(spec.train.validation)
    if not share or spare >= (spec.train.ensemble.folds if spec.train.ensemble else 1 / share):
        return spec
    return override(spec, {"train.validation": 0, "train.patience": None, "train.monitor": "loss"})


def from_sklearn(mlp: Any) -> Model:
    """The Model of a fitted MLPClassifier, MLPRegressor, FFNClassifier or FFNRegressor."""
    if not isinstance(mlp, MLPClassifier | MLPRegressor | _Estimator):
        raise SpecError(
            f"Expected a fitted MLPClassifier or MLPRegressor, but got {type(mlp).__name__}. "
            "Of a pipeline, pass the last step, and of a search, its best_estimator_."
        )
    validation.check_is_fitted(mlp, "model_" if isinstance(mlp, _Estimator) else "coefs_")
    if isinstance(mlp, _Estimator):
        return mlp.model_
    classes = getattr(mlp, "classes_", None)
    task = "regression" if classes is None else "classification"
    if mlp.out_activation_ == "logistic" and mlp.n_outputs_ > 1:
        task = "multilabel"
    activation = {"identity": "linear", "logistic": "sigmoid"}.get(mlp.activation, mlp.activation)
    spec: dict[str, Any] = {
        "name": type(mlp).__name__,
        "task": task,
        "hidden": [{"units": len(bias), "activation": activation} for bias in mlp.intercepts_[:-1]],
    }
    if mlp.out_activation_ == "exp":
        spec["loss"] = "poisson"
    if hasattr(mlp, "feature_names_in_"):
        spec["data"] = {
            "columns": dict.fromkeys(mlp.feature_names_in_, "number"),
            "other_columns": "ignore",
            "scale": "none",
            "target_scale": "none",
        }
    layers = [{"weights": w, "bias": b} for w, b in zip(mlp.coefs_, mlp.intercepts_, strict=True)]
    return build(spec, {"layers": layers}, classes=None if classes is None else classes.tolist())
