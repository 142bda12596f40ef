"""The command line's options and entry. Results go to standard output, and notices to error."""

import argparse
import gc
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from jaxffn import __version__
from jaxffn.errors import BAD_INPUT, each_notice_once, log
from jaxffn.signals import endings

TASKS = ("classification", "multilabel", "regression")


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="jaxffn", description="Train, inspect and ship feedforward networks."
    )
    top.add_argument("--version", action="version", version=f"jaxffn {__version__}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, does: str, **positional: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=does, description=does[0].upper() + does[1:] + ".")
        for argument, meaning in positional.items():
            sub.add_argument(argument, metavar=argument.upper(), help=meaning)
        sub.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY=VALUE",
            help="change a field of the spec, such as train.epochs=5",
        )
        return sub

    source = "a spec file, a shipped spec's name, or a table for the tuned recipe"
    model = "a model file, or a spec with all its weights written out"
    train = command("train", "train a network and write the model", spec=source)
    new = command("new", "write a spec to edit and commit", spec=source)
    search = command("search", "cross-validate the spec's search section", spec="a spec file")
    predict = command("predict", "write a prediction for each row", model=model, table="the rows")
    evaluate = command("evaluate", "score a model", model=model, table="rows with their targets")
    check = command("check", "validate specs and summarise their layers")
    trace = command("trace", "follow one input through the network", model=model)
    play = command("play", "open a page on which a network trains as you watch")
    report = command("report", "write one self-contained HTML page", model=model)
    export = command("export", "write the model for use elsewhere", model=model)
    commands.add_parser("schema", help="print the JSON Schema of specs, for an editor")

    for sub in (train, search, trace, report):
        sub.add_argument("--data", metavar="FILE", help="the rows, in place of the spec's own")
    for sub in (train, new, search, play):
        sub.add_argument(
            "--target",
            action="append",
            metavar="COLUMN",
            help="what to predict; repeat for several",
        )
        sub.add_argument("--task", choices=TASKS, help="where the target does not settle it")
    for sub, what, default in (
        (train, "MODEL", "a free name"),
        (new, "SPEC", "standard output"),
        (search, "SPEC", "not written"),
        (predict, "FILE", "standard output"),
        (report, "PAGE", "a free name"),
        (export, "FILE", "a free name"),
    ):
        sub.add_argument("--out", metavar=what, help=f"where to write (default: {default})")
    for sub in (train, search, predict):
        sub.add_argument("--devices", type=int, metavar="N", help="how many devices to use")

    train.add_argument("--history", metavar="FILE", help="also write the history: .csv or .jsonl")
    train.add_argument(
        "--out-of-fold", metavar="FILE", help="also write each row's held-out answer, as CSV"
    )
    train.add_argument(
        "--resume", action="store_true", help="continue from the checkpoint, if there is one"
    )
    train.add_argument(
        "--checkpoint-every", type=float, default=60, metavar="SECONDS", help="(default: 60)"
    )
    hosts = train.add_argument_group("several hosts")
    hosts.add_argument(
        "--distributed", action="store_true", help="join the other hosts; enough on a TPU slice"
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    hosts.add_argument("--processes", type=int, metavar="N", help="how many processes there are")
    hosts.add_argument("--process-index", type=int, metavar="I", help="this one's number, from 0")

    predict.add_argument("--id", metavar="COLUMN", help="copy this column to the output")
    predict.add_argument(
        "--interval", type=float, metavar="SHARE", help="add `low` and `high`, to cover such as 0.9"
    )
    predict.add_argument("--explain", type=int, metavar="N", help="add each row's N main reasons")
    predict.add_argument(
        "--strict", action="store_true", help="refuse rows that differ from those of training"
    )
    evaluate.add_argument("--json", action="store_true", help="print the scores as JSON")
    check.add_argument("specs", nargs="+", metavar="SPEC")
    trace.add_argument(
        "values", nargs="*", metavar="VALUE", help='one for each column; "" is a missing value'
    )
    trace._negative_number_matcher = re.compile(r"-\.?\d")  # argparse takes -1e-3 for an option
    trace.add_argument("--row", type=int, metavar="N", help="trace this row of the data, from 1")
    trace.add_argument(
        "--target", dest="truth", action="append", metavar="Y", help="go on to the backward pass"
    )
    trace.add_argument("--learning-rate", type=float, metavar="R", help="and then take one step")
    trace.add_argument("--all", action="store_true", help="leave no neuron or term out")
    play.add_argument("spec", nargs="?", metavar="SPEC", help="a spec, or a table with --target")
    play.add_argument("--port", type=int, default=0, metavar="N", help="(default: a free one)")
    report.add_argument(
        "--no-rows", action="store_true", help="leave every row of the data out of the page"
    )
    export.add_argument("--format", choices=("onnx", "stablehlo"), required=True)
    return top


def parsed(argv: Sequence[str] | None) -> argparse.Namespace:
    """Options may stand anywhere, though argparse ends a list of values at the first of them."""
    top = parser()
    arguments, rest = top.parse_known_args(argv)
    listed: Any = vars(arguments).get("values", vars(arguments).get("specs"))
    if rest and (listed is None or any(re.match(r"-[^.\d]", word) for word in rest)):
        top.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        listed += rest
    return arguments


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # a progress bar swaps in its own stream


class _Log(io.FileIO):
    """A closed pipe or a lost terminal is no reason to stop work."""

    def write(self, content: Any) -> int:
        with suppress(OSError):
            return super().write(content)
        return len(content)


def program() -> None:
    if sys.stderr:
        stream = io.BufferedWriter(_Log(sys.stderr.fileno(), "w", closefd=False))
        encoding = sys.stderr.encoding
        sys.stderr = io.TextIOWrapper(stream, encoding, "backslashreplace", line_buffering=True)
    # Importing and tracing make a million long-lived objects, which need no collecting.
    gc.set_threshold(200_000)
    # As an exception, a signal leaves no half-written file behind.
    for ending in endings():
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parsed(argv)
    from jaxffn.cli import commands  # `--help` needs none of it

    handler, level = _Notices(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with each_notice_once():
            getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `jaxffn predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except BAD_INPUT as error:
        print(f"error: {error}".replace("\n", "\n       "), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0
