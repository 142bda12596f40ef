"""Every score, against scikit-learn."""

import numpy as np
import pytest
from reference import log_softmax, sigmoid
from sklearn import metrics

import jaxffn as ffn

ROWS = 301
RANDOM = np.random.default_rng(0)
WEIGHTS = pytest.mark.parametrize(
    "weight", [None, RANDOM.integers(4, size=ROWS) / 3], ids=["equal", "weighted"]
)


def passing_through(units, activation, classes=None, **spec):
    """A model whose logits are its inputs."""
    output = {"activation": activation, "weights": np.eye(units)}
    return ffn.build({"output": output, **spec}, classes=classes)


def tied_logits(truth):
    return np.round(truth + np.random.default_rng(1).normal(size=truth.shape) - 0.5) / 2


def by_class(y, chosen, classes, how, means=False):
    found = {}
    for name, score in ("precision", metrics.precision_score), ("recall", metrics.recall_score):
        values = score(y, chosen, average=None, **how)
        found |= {f"{name}_{label}": value for label, value in zip(classes, values, strict=True)}
        found |= {name: values.mean()} if means else {}
    return found


@WEIGHTS
@pytest.mark.parametrize("positive", [None, "No", "Yes"])
@pytest.mark.parametrize("units", [1, 2])
def test_two_classes(units, positive, weight):
    yes = np.arange(ROWS) % 4 == 0
    y, z = np.where(yes, "Yes", "No"), tied_logits(yes[:, None])
    activation, x = ("sigmoid", z) if units == 1 else ("softmax", np.c_[-z, z] / 2)
    model = passing_through(units, activation, ["No", "Yes"], positive_class=positive)
    p, chosen, how = sigmoid(z[:, 0]), np.where(z[:, 0] > 0, "Yes", "No"), {"sample_weight": weight}
    assert ffn.predict(model, x).tolist() == chosen.tolist()
    assert ffn.predict_proba(model, x) == pytest.approx(np.c_[1 - p, p], abs=1e-6)
    assert ffn.evaluate(model, x, y, **how) == pytest.approx(
        {
            "loss": metrics.log_loss(y, p, **how),
            "log_loss": metrics.log_loss(y, p, **how),
            "accuracy": metrics.accuracy_score(y, chosen, **how),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, chosen, **how),
            "f1": metrics.f1_score(y, chosen, pos_label=positive or "Yes", **how),
            "auc": metrics.roc_auc_score(yes, p, **how),
            "brier": metrics.brier_score_loss(yes, p, **how),
            "precision": metrics.precision_score(y, chosen, pos_label=positive or "Yes", **how),
            "recall": metrics.recall_score(y, chosen, pos_label=positive or "Yes", **how),
            "average_precision": metrics.average_precision_score(
                y, -p if positive == "No" else p, pos_label=positive or "Yes", **how
            ),
            **by_class(y, chosen, ["No", "Yes"], how),
        }
    )


@WEIGHTS
def test_several_classes(weight):
    y, how = np.minimum(np.arange(ROWS) % 7, 3), {"sample_weight": weight}
    z = np.float32(np.eye(4)[y] + np.random.default_rng(2).normal(size=(ROWS, 4))).astype(float)
    z[:100] = z[100:200]  # ties
    p, chosen = np.exp(log_softmax(z)), z.argmax(1)
    assert ffn.evaluate(passing_through(4, "softmax"), z, y, **how) == pytest.approx(
        {
            "loss": metrics.log_loss(y, p, **how),
            "log_loss": metrics.log_loss(y, p, **how),
            "accuracy": metrics.accuracy_score(y, chosen, **how),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, chosen, **how),
            "f1": metrics.f1_score(y, chosen, average="macro", **how),
            "auc": metrics.roc_auc_score(y, p, multi_class="ovr", **how),
            "brier": metrics.brier_score_loss(y, p, **how),
            "average_precision": metrics.average_precision_score(y, p, **how),
            **by_class(y, chosen, range(4), how, means=True),
        }
    )


@WEIGHTS
@pytest.mark.parametrize("units", [2, 3])
def test_multilabel(units, weight):
    y, how = np.random.default_rng(3).integers(2, size=(ROWS, units)), {"sample_weight": weight}
    z, model = tied_logits(y), passing_through(units, "sigmoid")
    log_loss = np.mean([metrics.log_loss(y[:, k], sigmoid(z[:, k]), **how) for k in range(units)])
    assert (ffn.predict(model, z) == (z > 0)).all()
    assert ffn.evaluate(model, z, y, **how) == pytest.approx(
        {
            "loss": log_loss,
            "log_loss": log_loss,
            "accuracy": metrics.accuracy_score(y, z > 0, **how),
            "f1": metrics.f1_score(y, z > 0, average="macro", **how),
            "auc": metrics.roc_auc_score(y, z, **how),
            "brier": metrics.mean_squared_error(y, sigmoid(z), **how),
            "average_precision": metrics.average_precision_score(y, z, **how),
            **by_class(y, z > 0, range(units), how, means=True),
        }
    )


@WEIGHTS
@pytest.mark.parametrize("units", [1, 3])
def test_regression(units, weight):
    y, noise = np.random.default_rng(4).normal(size=(2, ROWS, units)) * np.arange(1, units + 1)
    x, how = y + noise / 2, {"sample_weight": weight}
    assert ffn.evaluate(passing_through(units, "linear"), x, y, **how) == pytest.approx(
        {
            "loss": metrics.mean_squared_error(y, x, **how),
            "rmse": metrics.root_mean_squared_error(y, x, **how),
            "mae": metrics.mean_absolute_error(y, x, **how),
            "r2": metrics.r2_score(y, x, **how),
        }
    )


@pytest.mark.parametrize("constant", [2.0, 0.1, 1e6 + 0.1])
def test_r2_of_a_constant_target_is_not_rounding_noise(constant):
    y = np.full(ROWS, constant)
    assert ffn.evaluate(passing_through(1, "linear"), y[:, None] + 1, y)["r2"] == 0


def test_auc_keeps_its_order_where_probabilities_round_to_one():
    scores = ffn.evaluate(passing_through(1, "sigmoid"), [[900], [1000], [1e4]], [0, 1, 1])
    assert (scores["auc"], scores["log_loss"]) == (1, pytest.approx(300))


def test_a_score_that_the_rows_leave_undefined_is_left_out():
    scores = ffn.evaluate(passing_through(1, "sigmoid"), [[1], [-1]], [1, 1])
    assert "auc" not in scores
    assert scores["accuracy"] == scores["balanced_accuracy"] == 0.5


def test_a_class_that_no_row_has_is_not_averaged_in():
    y, chosen = np.array([0, 0, 1, 1, 1]), np.array([0, 1, 1, 1, 2])
    scores = ffn.evaluate(passing_through(4, "softmax"), np.eye(4)[chosen], y)
    assert scores["f1"] == pytest.approx(metrics.f1_score(y, chosen, average="macro"))
    assert scores["balanced_accuracy"] == pytest.approx((1 / 2 + 2 / 3) / 2)
