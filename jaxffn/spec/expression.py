"""Derived features, such as `log(income)`. They are parsed into a tree and never run as Python."""

import math
import re
from dataclasses import dataclass
from typing import TypeAlias

from jaxffn.errors import SpecError
from jaxffn.text import suggest

FUNCTIONS = ("abs", "cos", "exp", "log", "log1p", "log10", "sin", "sqrt", "tan", "tanh")
MAX_LENGTH = 1000
MAX_DEPTH = 50

_TOKEN = re.compile(r"`[^`]+`|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|\w+|\*\*|\S")
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "^": 3, "**": 3}


@dataclass(frozen=True)
class Call:
    """One of FUNCTIONS or `negative` with one argument, or one of `+ - * / ^` with two."""

    function: str
    arguments: tuple["Expression", ...]


Expression: TypeAlias = Call | str | float
"""A call, a column's name or a constant."""


def parse(text: str) -> Expression:
    if len(text) > MAX_LENGTH:
        raise SpecError(f"a feature may be at most {MAX_LENGTH} characters long")
    parser = _Parser(text)
    tree = parser.expression(0, 1)
    parser.expect("", "an operator (put a name with spaces or signs in `back quotes`)")
    if not columns_of(tree):
        raise SpecError(f"the feature {text!r} uses no column")
    return tree


def columns_of(tree: Expression) -> tuple[str, ...]:
    """The columns that an expression reads, each once, from left to right."""
    if isinstance(tree, Call):
        return tuple(dict.fromkeys(name for part in tree.arguments for name in columns_of(part)))
    return (tree,) if isinstance(tree, str) else ()


class _Parser:
    """Precedence climbing. The empty token marks the end."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [*((m.group(), m.start()) for m in _TOKEN.finditer(text)), ("", len(text))]
        self.position = 0

    @property
    def token(self) -> str:
        return self.tokens[self.position][0]

    def advance(self) -> str:
        self.position += 1
        return self.tokens[self.position - 1][0]

    def error(self, wanted: str) -> SpecError:
        token, start = self.tokens[self.position]
        found = f"{token!r} at character {start + 1}" if token else "the end"
        return SpecError(f"in the feature {self.text!r}, expected {wanted} but found {found}")

    def expect(self, token: str, wanted: str) -> None:
        if self.token != token:
            raise self.error(wanted)
        self.advance()

    def expression(self, weakest: int, depth: int) -> Expression:
        if depth > MAX_DEPTH:
            raise SpecError(f"a feature may nest or chain at most {MAX_DEPTH} operations")
        tree = self.operand(depth)
        while _PRECEDENCE.get(self.token, -1) >= weakest:
            operator = self.advance().replace("**", "^")
            depth += 1
            groups_left = operator != "^"
            right = self.expression(_PRECEDENCE[operator] + groups_left, depth)
            tree = Call(operator, (tree, right))
        return tree

    def operand(self, depth: int) -> Expression:
        token = self.token
        if token == "-":
            self.advance()
            return Call("negative", (self.expression(_PRECEDENCE["^"], depth + 1),))
        if token == "(":
            self.advance()
            tree = self.expression(0, depth + 1)
            self.expect(")", "')'")
            return tree
        if len(token) > 2 and token[0] == "`":
            return self.advance()[1:-1]
        if re.match(r"\.?[0-9]", token) and math.isfinite(float(token)):
            return float(self.advance())
        if not token.isidentifier():
            raise self.error("a column, a number or a function")
        self.advance()
        if self.token != "(":
            return token
        if token not in FUNCTIONS:
            raise SpecError(f"unknown function {token!r}. {suggest(token, FUNCTIONS)}")
        return Call(token, (self.operand(depth),))
