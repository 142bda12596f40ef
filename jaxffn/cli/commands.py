"""Each command's work. What needs JAX is imported late, so that `check` answers at once."""

import json
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import jaxffn as ffn
from jaxffn import files
from jaxffn.cli import paths
from jaxffn.errors import DataError, DivergenceError, ModelFileError, SpecError, log
from jaxffn.spec.data import ENCODING_FIELDS
from jaxffn.spec.document import parse_setting
from jaxffn.spec.loader import SUFFIXES, load_with, locate, override, recipe, shipped, spec_text
from jaxffn.spec.schema import Spec
from jaxffn.spec.variations import check_variations
from jaxffn.text import aligned, listed

if TYPE_CHECKING:
    from jaxffn.tables.table import Table
    from jaxffn.workflows.fitting import Fitted


def train(arguments: Namespace) -> None:
    from jaxffn.cli import runtime
    from jaxffn.tables.sources import Source
    from jaxffn.training.devices import from_first_host, is_first_host
    from jaxffn.workflows.fitting import Job, run

    spec = _spec(arguments)
    spec_for = None if _is_spec(arguments.spec) else partial(recipe, changes=_for_table(arguments))
    runtime.prepare_jax(spec.dtype)
    with runtime.joined(arguments), ExitStack() as stack:
        out = from_first_host(_destination(stack, arguments, spec) if is_first_host() else "")
        checkpoint = ffn.Checkpoint(
            paths.checkpoint_of(out), arguments.checkpoint_every, arguments.resume
        )
        with runtime.progress() as show:
            job = Job(
                progress=show, devices=arguments.devices, checkpoint=checkpoint, spec_for=spec_for
            )
            fitted = run(spec, Source(None), job)
        if is_first_host():
            _save(fitted.model, out)
            if arguments.history:
                ffn.save_history(fitted.model.history, arguments.history)
            print(_summary(fitted))
            log.info("Wrote %s", files.public(out))
            if arguments.out_of_fold:
                _write_out_of_fold(fitted.model, arguments.out_of_fold)


def _save(model: "ffn.Model", out: str) -> None:
    """A store that fails at the last moment must not cost the model."""
    try:
        ffn.save(model, out)
    except ModelFileError as error:
        if not files.is_url(out):
            raise
        with paths.chosen(None, model.spec.name, ".safetensors") as instead:
            ffn.save(model, instead)
        raise ModelFileError(f"{error} The model is in {instead} instead.") from error


def _destination(stack: ExitStack, arguments: Namespace, spec: Spec) -> str:
    out = stack.enter_context(
        paths.chosen(arguments.out, spec.name, ".safetensors", arguments.resume)
    )
    inputs = [arguments.spec, *paths.data_files(spec)]
    taken = [os.path.realpath(files.local(name)) for name in (out, paths.checkpoint_of(out))]
    for option, name in (
        ("--history", arguments.history),
        ("--out-of-fold", arguments.out_of_fold),
    ):
        if not name:
            continue
        if os.path.realpath(files.local(name)) in taken:
            raise SpecError(
                f"{option} names the same file as --out, its checkpoint or the history."
            )
        paths.check(name, inputs)
        taken.append(os.path.realpath(files.local(name)))
    _check_csv("--out-of-fold", arguments.out_of_fold)
    paths.check(out, inputs)
    return out


def _check_csv(option: str, name: str | None) -> None:
    from jaxffn.tables.formats import READERS

    if name and files.public(name).lower().endswith((*READERS, ".gz")):
        raise SpecError(
            f"{option} {files.public(name)}: predictions are CSV. End the name in .csv."
        )


def _write_out_of_fold(model: "ffn.Model", path: str) -> None:
    from jaxffn.cli.predictions import answer_columns
    from jaxffn.tables.output import write_csv

    answers = model.out_of_fold
    if answers is None:
        raise SpecError(
            "--out-of-fold needs validation rows that are held out of a table in memory. "
            "The model is written all the same."
        )
    with files.writing(path) as file:
        write_csv([answer_columns(model, answers)], file)


def _summary(fitted: "Fitted") -> str:
    from jaxffn.workflows import summaries

    model, spec, scores = fitted.model, fitted.model.spec, fitted.model.scores
    lines = [model.description, *summaries.notes(spec, scores)]
    if not scores and not fitted.problem.spool:
        lines.append("No rows were held out, so these scores are of the training rows.")
        scores = {"training": fitted.training_scores()}
    if not scores:
        return "\n".join(lines)
    lines += summaries.class_notes(spec, model.threshold)
    for table in filter(None, (summaries.score_rows(scores), summaries.class_rows(scores))):
        lines += ["", aligned(table)]
    kind = next(iter(scores))
    name = summaries.headline(spec, scores[kind])
    lines += ["", f"{kind} {name}: {summaries.figure(scores, kind, name)}"]
    return "\n".join([*lines, *summaries.warnings(spec, model.encoding.targets, scores)])


def new(arguments: Namespace) -> None:
    spec, out = _spec(arguments), arguments.out
    if out:
        paths.check(out, [arguments.spec, *paths.data_files(spec)])
    if not _is_spec(arguments.spec):
        from jaxffn.workflows.preparing import pinned_recipe

        spec = pinned_recipe(spec, _for_table(arguments))
    as_json = bool(out and out.endswith(".json"))
    text = spec_text(spec, "json" if as_json else "yaml", os.path.dirname(out or ""))
    if _is_spec(arguments.spec) and not (_changes(arguments) or paths.data_files(spec) or as_json):
        source = Path(locate(arguments.spec))
        if source.suffix != ".json":  # a copy keeps the comments
            lines = source.read_text(encoding="utf-8-sig").splitlines(keepends=True)
            text = "".join(line for line in lines if "yaml-language-server" not in line)
    if out:
        _write(out, text.encode())
    else:
        sys.stdout.write(text)


def search(arguments: Namespace) -> None:
    from jaxffn.cli import runtime

    spec = _spec(arguments)
    runtime.prepare_jax(spec.dtype)
    if not _is_spec(arguments.spec):
        spec = recipe(ffn.resolve(spec).task or "regression", _for_table(arguments))
    if arguments.out:
        paths.check(arguments.out, [arguments.spec, *paths.data_files(spec)])
    with runtime.progress() as show:
        ranking = ffn.search(spec, devices=arguments.devices, progress=show)
    print(aligned(ranking.rows()))
    if not ranking[0].scores:
        raise DivergenceError("Every candidate diverged.")
    if arguments.out:
        ffn.save_spec(ranking[0].spec, arguments.out)
        log.info("Wrote the best spec to %s", files.public(arguments.out))


def predict(arguments: Namespace) -> None:
    from jaxffn.cli.predictions import Options, prediction_chunks
    from jaxffn.tables.output import write_csv

    model, out = _model(arguments), arguments.out
    _check_csv("--out", out)
    if out:
        paths.check(out, [arguments.model, arguments.table])
    options = Options(*(getattr(arguments, name) for name in Options._fields))
    with files.writing(out) if out else _standard_output(held=options.strict) as file:
        write_csv(prediction_chunks(model, arguments.table, options), file)


@contextmanager
def _standard_output(held: bool) -> Iterator[IO[bytes]]:
    """If it is held back, a refusal at the last row leaves it empty."""
    if not held:
        yield sys.stdout.buffer
        return
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout.buffer)


def evaluate(arguments: Namespace) -> None:
    from jaxffn.workflows import summaries

    model = _model(arguments)
    scores = {"": ffn.evaluate(model, arguments.table)}
    for note in summaries.class_notes(model.spec, model.threshold):
        log.info("%s", note)
    tables = filter(None, (summaries.score_rows(scores)[1:], summaries.class_rows(scores)))
    print(json.dumps(scores[""]) if arguments.json else "\n\n".join(map(aligned, tables)))


def check(arguments: Namespace) -> None:
    mistakes = []
    for name in arguments.specs:
        try:
            spec = load_with(name, _changes(arguments))
            check_variations(spec, name)
        except SpecError as error:
            mistakes.append(str(error))
        else:
            print(f"{name}: valid\n{aligned(spec.summary())}\n")
    if mistakes:
        raise SpecError("\n".join(mistakes))


def trace(arguments: Namespace) -> None:
    from jaxffn.explain.trace import worked_lines

    if arguments.values and (arguments.data or arguments.row is not None):
        raise DataError("Give either a VALUE for each column or --row N, not both.")
    if arguments.data and arguments.row is None:
        raise DataError("Say which row of the data to trace: --row N, counting from 1.")
    if arguments.learning_rate is not None and not arguments.truth:
        raise DataError("A step needs the row's right answer. Give it as --target Y.")
    model = _model(arguments)
    row = _row(model, arguments)
    if arguments.truth:
        print(
            ffn.backward(model, row, arguments.truth, arguments.learning_rate, full=arguments.all)
        )
    else:
        print("\n".join(worked_lines(model, row, arguments.all)))


def _row(model: "ffn.Model", arguments: Namespace) -> "Table":
    """A row of the data, or the values, read as the cells of a table are."""
    from jaxffn.data.roles import own_source, read_inputs
    from jaxffn.tables.sources import Source

    spec, encoding, values, number = model.spec, model.encoding, arguments.values, arguments.row
    if number is not None:
        table = read_inputs(spec, encoding, own_source(spec, Source(arguments.data)).x)
        if not 1 <= number <= len(table):
            raise DataError(f"--row {number}: the data has {len(table):,} rows, counted from 1.")
        return table.take(slice(number - 1, number))
    if len(values) != len(encoding.columns):
        raise DataError(
            f"The model takes {len(encoding.columns)} value(s) ({listed(encoding.columns, 20)}), "
            f'but got {len(values)}. Write "" for a missing one, or trace a row of a table with '
            "--data FILE --row N."
        )
    by_name = replace(encoding, array_width=None)
    return read_inputs(spec, by_name, dict(zip(encoding.columns, values, strict=True)))


def play(arguments: Namespace) -> None:
    from jaxffn.cli import runtime
    from jaxffn.play.server import serve
    from jaxffn.play.session import Session
    from jaxffn.play.settings import DEFAULT

    if arguments.spec and _is_spec(arguments.spec):
        spec = _spec(arguments)
    else:
        changes = _for_table(arguments) if arguments.spec else _changes(arguments)
        spec = load_with(DEFAULT, changes)
    runtime.prepare_jax(spec.dtype)
    serve(Session(spec), arguments.port)


def report(arguments: Namespace) -> None:
    model = _model(arguments)
    with paths.chosen(arguments.out, model.spec.name, ".html") as out:
        paths.check(out, [arguments.model, arguments.data, *paths.data_files(model.spec)])
        _write(out, ffn.report(model, arguments.data, rows=not arguments.no_rows).encode())


def export(arguments: Namespace) -> None:
    model, kind = _model(arguments), arguments.format
    with paths.chosen(arguments.out, model.spec.name, f".{kind}") as out:
        paths.check(out, [arguments.model, *paths.data_files(model.spec)])
        _write(out, ffn.to_onnx(model) if kind == "onnx" else ffn.to_stablehlo(model))
    if kind == "stablehlo" and not model.encoding.identity:
        log.warning("It takes the numbers that ffn.encode gives. For raw rows, use --format onnx.")


def schema(arguments: Namespace) -> None:
    print(json.dumps(ffn.json_schema(), indent=2))


def _write(path: str, content: bytes) -> None:
    with files.writing(path) as file:
        file.write(content)
    log.info("Wrote %s", files.public(path))


def _changes(arguments: Namespace) -> dict[str, Any]:
    """`--set`, and the options that are short for it."""
    short = {"data.target": vars(arguments).get("target"), "task": vars(arguments).get("task")}
    changes = {key: value for key, value in short.items() if value}
    return changes | dict(map(parse_setting, arguments.set))


def _is_spec(name: str) -> bool:
    """Whether an argument names a spec rather than a table or a model."""
    if files.is_url(name):
        return False
    if name.lower().endswith(SUFFIXES) or (name in shipped() and not os.path.isfile(name)):
        return True
    return not os.path.exists(name) and not Path(name).suffix  # a misspelt name


def _for_table(arguments: Namespace) -> dict[str, Any]:
    """The changes that apply the tuned recipe to the table that SPEC names."""
    stem = Path(files.public(arguments.spec)).name.partition(".")[0]
    return {"name": stem, "data.source": files.anchored(arguments.spec), **_changes(arguments)}


def _spec(arguments: Namespace) -> Spec:
    """The spec that SPEC names. Or for a table, enough of one to read it and find its task."""
    data = vars(arguments).get("data")
    if _is_spec(arguments.spec):
        spec = load_with(arguments.spec, _changes(arguments))
        return override(spec, {"data.source": files.anchored(data)}) if data else spec
    if data:
        raise SpecError(f"{files.public(arguments.spec)} is a table already. Leave --data out.")
    reading = ("name", "data", "task", "loss", "dtype")
    changes = _for_table(arguments).items()
    return load_with({}, {key: value for key, value in changes if key.partition(".")[0] in reading})


def _model(arguments: Namespace) -> "ffn.Model":
    """The model that MODEL names. `--set` can change how it reads tables."""
    from jaxffn.cli import runtime
    from jaxffn.workflows import archives
    from jaxffn.workflows.model_files import unpack

    changes = _changes(arguments)
    table = vars(arguments).get("table") or vars(arguments).get("data")
    if "data.skip_footer" in changes and table:  # a footer is a fact about one file
        changes["data.source"] = files.anchored(table)
    reading = {key: changes.pop(key) for key in list(changes) if key.startswith("data.")}
    for key in reading:
        if key.split(".")[1] in ENCODING_FIELDS and not key.startswith("data.exclude"):
            raise SpecError(f"--set {key}: the model's encoding is fixed. Train a new model.")
    if _is_spec(arguments.model):
        spec = load_with(arguments.model, changes)
        runtime.prepare_jax(spec.dtype)
        model = ffn.build(spec)
    else:
        for key in changes.keys() - {"positive_class", "threshold"}:
            raise SpecError(
                f"--set {key}: a trained model takes only `data.` settings and `threshold`."
            )
        description, arrays = archives.read(arguments.model, "model")
        with archives.damage(files.public(arguments.model)):
            runtime.prepare_jax(description["spec"]["dtype"])
        model = unpack(arguments.model, description, arrays)
    if reading and not model.spec.data:
        reading = {"data.scale": "none", "data.target_scale": "none"} | reading
    is_retuned = changes.keys() & {"threshold", "positive_class"}
    if is_retuned and isinstance(changes.get("threshold", model.spec.threshold), str):
        raise SpecError("Only training can tune a threshold. Give a number: --set threshold=0.3.")
    changes |= reading
    return replace(model, spec=override(model.spec, changes)) if changes else model
