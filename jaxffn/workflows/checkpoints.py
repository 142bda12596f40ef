"""Runs that survive a kill: saved by elapsed time and on a signal, and resumed to the same bits."""

import signal
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import optax

from jaxffn import files, signals
from jaxffn.batch import dense
from jaxffn.data.columns import fit_encoding
from jaxffn.data.encoding import Encoding
from jaxffn.data.targets import fit_targets
from jaxffn.errors import DataError, ModelFileError, SpecError, log
from jaxffn.network.params import extra_of, stack
from jaxffn.spec.document import dotted
from jaxffn.spec.loader import file_fields, override
from jaxffn.spec.schema import Spec
from jaxffn.text import sentences
from jaxffn.training.batches import Member
from jaxffn.training.devices import from_each_host, from_first_host, is_first_host, max_over_hosts
from jaxffn.training.driver import Progress, run_layouts, to_bits
from jaxffn.training.loop import Run
from jaxffn.workflows import archives
from jaxffn.workflows.dividing import Division
from jaxffn.workflows.members import Team
from jaxffn.workflows.preparing import Problem

LENGTHS = {"train.epochs", "train.steps", "train.min_steps", "train.max_steps"}


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """Where and how often `fit` saves its run."""

    path: files.Location
    every: float = 60
    """Seconds between saves."""
    resume: bool = True
    """If False, start afresh: an unfinished run is then an error, and a short run saves nothing."""

    def __repr__(self) -> str:
        return f"Checkpoint({files.public(self.path)!r}, every={self.every}, resume={self.resume})"


@dataclass(frozen=True)
class Identity:
    """What makes two runs the same run: for a checkpoint, and for the hosts of one job."""

    teams: Sequence[Team]
    """The model's, and any backtest's, whose rows follow from those."""
    optimizer: optax.GradientTransformation | None

    @property
    def problem(self) -> Problem:
        return self.teams[0].problem

    @property
    def members(self) -> list[Member]:
        return [member for team in self.teams for member in team.members]

    @property
    def runs(self) -> list[Progress]:
        return [run for team in self.teams for run in team.runs]

    @cached_property
    def description(self) -> dict[str, Any]:
        """It reads all the rows. With a stream, every host must ask for it together."""
        problem, spool = self.problem, self.problem.spool
        spec = problem.spec.model_dump(mode="json", exclude={"search"})
        for section, key in file_fields(spec):  # files may move, so long as their rows are the same
            section[key] = "a file"
        spec["fit"] = {"optimizer": "your own" if self.optimizer else "the spec's"}
        starts = jax.tree.leaves([member.given for member in self.members])
        spec["fit"]["start"] = f"params of checksum {_checksum(starts)}" if starts else "the spec's"
        data = {
            "number of hosts that stream": len(spool.shares) if spool else 0,
            "number of training rows": sum(spool.counts) if spool else len(problem.splits[0].train),
            "list of classes": repr(problem.encoding.targets.classes),
        }
        return {"spec": spec, "data": data, "checksum": _checksum(self._arrays())}

    def _arrays(self) -> Iterator[np.ndarray]:
        """The rows as the network sees them, the splits, and a stream's checksums."""
        dataset, spool = self.problem.dataset, self.problem.spool
        for start in range(0, dataset.padding + 1, 1024):
            rows = dataset.rows.take(slice(start, start + 1024))
            yield dense(np, rows.numbers, rows.codes, dataset.categories)
        yield from (dataset.rows.y, dataset.rows.weight)
        yield from (rows for split in self.problem.splits for rows in split)
        if spool:
            yield np.array(spool.checksums(dataset.categories))

    def check_hosts_agree(self) -> None:
        """Hosts with different specs would hang, and with different rows would learn nonsense."""
        if jax.process_count() == 1:
            return
        first, *others = from_each_host(self.description)
        for number, other in enumerate(others, 1):
            settings, data = _changed_settings(first, other), _changed_data(first, other)
            if settings:
                changes = "; ".join(settings.values())
                raise SpecError(f"Host {number} has another spec than host 0: {changes}.")
            if data:
                raise DataError(
                    f"Host {number} has other rows than host 0: {data}. Give every host the same "
                    "data; with data.stream: true, each reads only its share of it."
                )


def _checksum(arrays: Any) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, str]:
    """A phrase for each field of the spec that differs, but for what the checksum covers."""
    covered = ["data.formats", "train.weight_by_class"]
    if new["spec"]["task"] != "regression":
        covered.append("data.target_scale")
    changes = _differences(old["spec"], new["spec"])
    return {key: phrase for key, phrase in changes if not key.startswith(tuple(covered))}


def _differences(old: Any, new: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, str]]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        # A field that a later release added is absent from an older checkpoint, and no change.
        for key in (old | new) if path[-1:] in (("columns",), ("class_weight",)) else old:
            yield from _differences(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield dotted(path), f"{dotted(path)} was {old!s:.60} and is now {new!s:.60}"


def _changed_data(old: dict[str, Any], new: dict[str, Any]) -> str:
    """A phrase for how the rows differ, if they do."""
    for name, value in new["data"].items():
        if old["data"][name] != value:
            return f"the {name} was {old['data'][name]!s:.60} and is now {value!s:.60}"
    return "" if old["checksum"] == new["checksum"] else "the rows' values or their order differ"


class SavedRun:
    """A checkpoint's file, if a run has one, from before its rows are read until it ends."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        """Fail now, rather than a minute into training."""
        self._checkpoint = checkpoint or Checkpoint("")
        self._name = files.public(self._checkpoint.path)
        found = self._read() if checkpoint and is_first_host() else None
        found = from_first_host(found) if checkpoint else None
        self._description, self._arrays = found or ({}, {})
        # Format 1 chose its inputs by other rules, and took a stream's statistics from its sample.
        began = self._description.get("began_in", self._description.get("format_version"))
        self._began_in = began or archives.FORMAT_VERSION

    def _read(self) -> tuple[dict[str, Any], dict[str, np.ndarray]] | None:
        path = self._checkpoint.path
        files.check_writable(path)
        files.remove_partial(path)
        if not files.exists(path):
            return None
        description, arrays = archives.read(path, "checkpoint")
        if self._checkpoint.resume:
            return description, arrays
        if not description.get("finished"):
            raise ModelFileError(
                f"{self._name} holds an unfinished run. Continue it with --resume, or delete "
                "that file to start afresh."
            )
        files.remove(path)
        return None

    @property
    def shares(self) -> int:
        """How many hosts a streamed run began on, and otherwise 0."""
        with archives.damage(self._name):
            return int(self._description.get("data", {}).get("number of hosts that stream", 0))

    @property
    def cross_fits(self) -> bool:
        """A run of format 1 kept no answers for its validation rows."""
        return self._began_in > 1

    def as_begun(self, spec: Spec) -> Spec:
        """The spec, but with the defaults and the recipe of format 1 if the run began so."""
        if self._began_in > 1:
            return spec
        changes: dict[str, Any] = {}
        with archives.damage(self._name):
            old = self._description["spec"]
            # Format 1 had no trends, so a spec with them is not the user's, but a shipped recipe.
            if spec.data and spec.data.trends and old["data"] and old["embedding"]:
                changes = {key: old[key] for key in ("embedding", "hidden", "output", "loss")}
                changes["train"] = old["train"] | {"validation": spec.train.validation}
                changes["data.trends"] = False
                log.info("The run in %s goes on with the recipe that it began with.", self._name)
            if spec.data and old["data"]:
                changes["data.target_scale"] = spec.data.target_scale or old["data"]["target_scale"]
                changes["data.backtest"] = False
        return override(spec, changes | {"train.copies": "apart"})

    def reading(self, spec: Spec) -> Spec:
        """The spec to read the rows by: a run of format 1 keeps the kinds that its columns had."""
        if self._began_in > 1 or not spec.data:
            return spec
        with archives.damage(self._name):
            columns = dict((self._description["spec"]["data"] or {}).get("columns", {}))
        return override(spec, {"data.columns": columns | dict(spec.data.columns)})

    def encoding(self, division: Division) -> Encoding | None:
        """The encoding of a run of format 1, fitted as it first was; None for any other."""
        if self._began_in > 1:
            return None
        spec, sample = division.spec, division.training._replace(stream=None)
        spec = override(spec, {"data.other_columns": "ignore"}) if spec.data else spec
        return fit_encoding(spec, sample, fit_targets(spec, sample, tames=False))

    def restore(self, identity: Identity) -> None:
        """Put each member's saved progress in its team."""
        if not self._description:
            return
        with archives.damage(self._name):
            steps = [int(step) for step in self._description["steps"]]
            settings = _changed_settings(self._description, identity.description)
            data = _changed_data(self._description, identity.description)
        self._refuse(settings, data, identity.members, steps)
        with archives.damage(self._name):
            layouts = run_layouts(identity.members, identity.optimizer)
            each = enumerate(zip(identity.members, steps, layouts, strict=True))
            runs = [self._progress(f"{i}", *own) for i, own in each]
        if self._description["finished"] and all(run.done or not run.step for run in runs):
            log.info("The run in %s is finished.", self._name)
        else:
            log.info("Resuming from %s at step %s.", self._name, f"{min(steps):,}")
        self._arrays = {}
        for team in identity.teams:
            team.runs[:], runs = runs[: len(team.runs)], runs[len(team.runs) :]

    def _refuse(
        self, settings: dict[str, str], data: str, members: Sequence[Member], steps: list[int]
    ) -> None:
        advice = (
            "Undo the change, or delete that file to start afresh. To go on from its weights "
            "alone, pass it to ffn.fit as start=."
        )
        may_grow = all(
            not member.spec.train.depends_on_length and member.plan.total >= step
            for member, step in zip(members, steps, strict=False)
        )
        refused = {key: text for key, text in settings.items() if not (key in LENGTHS and may_grow)}
        settled_by_data = {"inputs", "output.units", "embedding.numbers", "embedding.categories"}
        if refused and not (data and settled_by_data.issuperset(refused)):
            why = "A run's length can only grow, and only if its schedule is constant."
            problem = f"{self._name} is of another run: {'; '.join(refused.values())}."
            raise SpecError(sentences(problem, why if LENGTHS & set(refused) else "", advice))
        if data:
            raise DataError(f"{self._name} is of a run on other data: {data}. {advice}")

    def _progress(self, prefix: str, member: Member, step: int, layout: Run) -> Progress:
        arrays = self._arrays
        if f"{prefix}/records" not in arrays:
            return Progress()
        run = archives.tree_like(jax.eval_shape(to_bits, layout), arrays, f"{prefix}/run")
        snapshots = dict.fromkeys(arrays[f"{prefix}/snapshot_steps"].tolist(), layout.state.params)
        return Progress(
            step=step,
            done=bool(run.stopped) or step == member.plan.total,
            log=[arrays[f"{prefix}/records"]],
            snapshots=archives.tree_like(snapshots, arrays, f"{prefix}/snapshots"),
            runs=stack([run]),
        )

    def saving(self, calls: Iterator[None], identity: Identity) -> Generator[None, None, None]:
        """Pass the calls on, saving in between."""
        last, wanted, runs = time.monotonic(), self._checkpoint.resume, identity.runs
        with signals.deferred() as received:
            for _ in calls:
                is_due = time.monotonic() - last >= self._checkpoint.every
                due, number = max_over_hosts(is_due, max(received, default=0))
                finished = all(run.done for run in runs)
                saved = bool(number or due or (finished and wanted))
                if saved:
                    # The other hosts wait here, so that none leaves while the file is written.
                    (written,) = max_over_hosts(is_first_host() and self._save(identity, runs))
                    last, wanted = time.monotonic(), True
                if number and not finished:
                    where = f"is saved in {self._name}" if written else "could not be saved"
                    log.warning("Stopped. The run %s.", where)
                    if number == signal.SIGINT:
                        raise KeyboardInterrupt
                    raise SystemExit(128 + int(number))
                try:
                    yield
                except GeneratorExit:  # a callback has ended the run, or has failed
                    if wanted and not saved and is_first_host():
                        self._save(identity, runs)
                    raise

    def _save(self, identity: Identity, runs: Sequence[Progress]) -> bool:
        description = identity.description | {
            "steps": [run.step for run in runs],
            "finished": all(run.done for run in runs),
            "began_in": self._began_in,
        }
        with suppress(ModelFileError):  # which only `start=` would miss
            description["extra"] = archives.skeleton(extra_of(identity.members[0].given))
        arrays: dict[str, Any] = {}
        for i, run in enumerate(runs):
            if run.runs is not None:
                arrays |= archives.named_leaves(run.run, f"{i}/run")
                arrays |= archives.named_leaves(run.snapshots, f"{i}/snapshots")
                arrays[f"{i}/records"] = run.records
                arrays[f"{i}/snapshot_steps"] = np.array(list(run.snapshots), np.int64)
        try:
            archives.write(self._checkpoint.path, "checkpoint", description, arrays)
        except ModelFileError as error:
            log.warning("%s The last good checkpoint, if there is one, is left as it was.", error)
            return False
        return True
