"""Which rows are held out.

Each row has an input of its own here, whose weights leave zero only if the row is trained on.
"""

import numpy as np
import pytest

import jaxffn as ffn

CLASSES = "classification"


def one_hot_fit(y, task, roles=None, sample_weight=None, **train):
    """One epoch of a perceptron. `roles` may give each row's `group` and `time`."""
    x = np.eye(len(y), max(len(y), 100))
    output = {"init": "zeros", "bias": False}
    plain = {"optimizer": {"name": "sgd", "learning_rate": 1}, "batch_size": 16, "epochs": 1}
    spec = {"task": task, "output": output, "train": plain | train}
    if roles:
        x = {f"row {row}": column for row, column in enumerate(x.T)}
        spec["data"] = {
            "columns": dict.fromkeys(x, "number"),
            "other_columns": "ignore",
            "scale": "none",
            "backtest": False,
            "target_scale": "none",
            **{role: role for role in roles},
        }
        x |= roles
    return ffn.fit(spec, x, y, sample_weight=sample_weight)


def split_of(weights, rows):
    trained = np.asarray(weights)[:rows].any(axis=1)
    return np.flatnonzero(trained), np.flatnonzero(~trained)


def holdout(y, task, roles=None, **train):
    """The rows that were trained on, and the others."""
    model = one_hot_fit(y, task, roles, **train)
    return split_of(model.params["layers"][0]["weights"], len(y))


def folds(y, task, count, roles=None, **train):
    """For each member of an ensemble, the rows that it trained on, and the others."""
    model = one_hot_fit(y, task, roles, ensemble={"folds": count}, **train)
    return [split_of(weights, len(y)) for weights in model.params["layers"][0]["weights"]]


def amounts(rows):
    return np.arange(rows) + 0.5


def test_classes_are_held_out_in_proportion():
    y = np.repeat([0, 1, 2], [700, 250, 50])
    _, held = holdout(y, CLASSES, validation=0.2)
    assert np.bincount(y[held]).tolist() == [140, 50, 10]
    counts = [np.bincount(y[held]).tolist() for _, held in folds(np.eye(3)[y], CLASSES, 5)]
    assert counts == [[140, 50, 10]] * 5


def test_the_seed_decides_and_validation_rows_caps():
    def held(seed):
        train = {"validation": 0.5, "validation_rows": 7, "seed": seed}
        return holdout(amounts(100), "regression", **train)[1].tolist()

    assert held(0) == held(0) != held(1)
    assert len(held(0)) == 7
    assert [len(part) for part in holdout(amounts(100), "regression", validation=0)] == [100, 0]


def test_the_rows_that_are_not_trained_on_are_the_ones_that_validate():
    y = amounts(100)
    model = one_hot_fit(y, "regression")
    _, held = split_of(model.params["layers"][0]["weights"], 100)
    assert model.scores["validation"]["mae"] == pytest.approx(y[held].mean())
    model = one_hot_fit(y, "regression", ensemble={"folds": 4})
    assert model.scores["validation"]["mae"] == pytest.approx(y.mean())


@pytest.mark.parametrize("seed", range(30))
def test_splits_partition_the_rows_and_keep_groups_and_classes(seed):
    rng = np.random.default_rng(seed)
    y = np.r_[1:8, rng.geometric(0.5, 93).clip(max=7)]
    groups = rng.integers(0, 30, 100) if seed % 2 else np.arange(100)
    roles = {"group": groups} if seed % 2 else None
    rows = np.r_[0:7, 7 + rng.permutation(93)[:73]]
    weight = np.isin(np.arange(100), rows).astype(float)

    def splits(**train):
        model = one_hot_fit(y, CLASSES, roles, weight, seed=seed, **train)
        # Only a row that its member never saw gets the same probability for every class.
        assert model.scores["validation"]["log_loss"] == pytest.approx(np.log(7))
        members = np.reshape(model.params["layers"][0]["weights"], (-1, 100, 7))
        trained = [split_of(weights, 100)[0] for weights in members]
        return [(train, np.setdiff1d(rows, train)) for train in trained]

    k_folds = splits(ensemble={"folds": 4})
    for train, held in [*splits(validation=rng.uniform(0.1, 0.9)), *k_folds]:
        assert set(train) < set(rows)
        assert set(y[train]) == set(y)
        assert not set(groups[train]) & set(groups[held])
    assert np.bincount(np.concatenate([held for _, held in k_folds])).max() == 1


def uneven_times(rng):
    return rng.permutation(np.r_[np.arange(5), rng.geometric(rng.uniform(0.05, 0.8), 95)])


@pytest.mark.parametrize("seed", range(10))
def test_times_hold_out_the_future(seed):
    rng = np.random.default_rng(seed)
    times = uneven_times(rng)
    train, held = holdout(rng.integers(0, 2, 100), CLASSES, {"time": times})
    assert train.tolist() == np.flatnonzero(times < times[held].min()).tolist()


def mean_times(times, count):
    """For each fold of a cross-validation, the mean time of its training and its held rows."""

    def errors(rate):
        train = {"optimizer": {"name": "sgd", "learning_rate": rate}, "batch_size": 128}
        data = {"time": "t", "columns": {"zero": "number"}, "exclude": "t", "target_scale": "none"}
        spec = {"task": "regression", "data": data, "train": train | {"steps": 1, "validation": 0}}
        rows = {"zero": times * 0, "t": times}
        return np.array(ffn.cross_validate(spec, rows, times, folds=count)["mae"])

    held = errors(rate=0)  # The bias stays at 0.
    return held - errors(rate=0.5), held  # One step takes it to the training rows' mean.


@pytest.mark.parametrize("seed", range(10))
def test_each_fold_trains_on_all_the_periods_before_its_own(seed):
    times = uneven_times(np.random.default_rng(seed))
    trained, held = mean_times(times, 4)
    for fold in reversed(range(4)):
        starts = [t for t in set(times) if times[times >= t].mean() == pytest.approx(held[fold])]
        assert len(starts) == 1
        times = times[times < starts[0]]
        assert trained[fold] == pytest.approx(times.mean(), abs=1e-4)


def test_even_times_give_even_periods():
    times = np.arange(12)[::-1]
    _, held = holdout(amounts(12), "regression", {"time": times}, validation=0.25)
    assert held.tolist() == [0, 1, 2]
    trained, held = mean_times(times, 3)
    assert trained == pytest.approx([np.mean(range(end)) for end in (3, 6, 9)])
    assert held == pytest.approx([4, 7, 10])


def test_with_times_the_groups_that_start_last_are_held_out():
    roles = {"time": np.arange(6), "group": [9, 5, 7, 5, 7, 9]}
    _, held = holdout(amounts(6), "regression", roles, validation=0.3)
    assert held.tolist() == [2, 4]


@pytest.mark.parametrize(
    ("y", "role", "message"),
    [
        ([0, 1, 1, 0], None, "4 rows"),
        (list("abcdef"), None, "6 rows in 6 classes"),
        ([0, 1] * 5, "group", "data.group"),
        ([0, 1] * 5, "time", "data.time"),
    ],
)
def test_too_few_rows_say_what_to_set(y, role, message):
    spec = {"task": CLASSES, "data": {role: "same"} if role else {}}
    rows = {"x": amounts(len(y)), "same": np.zeros(len(y))}
    with pytest.raises(ffn.DataError, match=f"{message}.*`train.validation: 0`"):
        ffn.fit(spec, rows, y)
    with pytest.raises(ffn.DataError, match=f"{message}.*fewer `folds`"):
        ffn.cross_validate(spec, rows, y, folds=5)
