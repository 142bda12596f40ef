"""Builds an ONNX graph from ordinary arithmetic."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from jaxffn import __version__
from jaxffn.errors import require

if TYPE_CHECKING:
    import onnx
else:
    onnx = require("onnx", "onnx")

OPSETS = {"": 20, "ai.onnx.ml": 2}  # 20 is the first that can trim text
ROWS = "rows"


def _operator(kind: str, dtype: DTypeLike | None = None) -> Callable[..., "Tensor"]:
    return lambda x, *others: x.op(kind, *others, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. Numbers and arrays that meet it become constants of its type."""

    graph: "Graph"
    name: str
    dtype: np.dtype[Any]

    def op(
        self, kind: str, *others: Any, dtype: DTypeLike | None = None, **attributes: Any
    ) -> "Tensor":
        """An operator's result, which has this tensor's type unless `dtype` gives another."""
        inputs = [self, *map(self.like, others)]
        return self.graph.node(kind, inputs, self.dtype if dtype is None else dtype, **attributes)

    def __array_namespace__(self) -> SimpleNamespace:
        return namespace(self.graph)

    def like(self, value: Any) -> "Tensor":
        return value if isinstance(value, Tensor) else self.graph.constant(value, self.dtype)

    def astype(self, dtype: DTypeLike) -> "Tensor":
        return self if self.dtype == dtype else self.op("Cast", dtype=dtype, to=_type(dtype))

    def unsqueeze(self, axis: int) -> "Tensor":
        return self.op("Unsqueeze", self.graph.constant([axis], np.int64))

    def __getitem__(self, key: tuple[slice, Any]) -> "Tensor":
        """`x[:, columns]`, for a place, a list of places, or a slice with both of its ends."""
        _, columns = key
        if isinstance(columns, slice):
            columns = range(columns.start, columns.stop)
        return self.op("Gather", self.graph.constant(columns, np.int64), axis=1)

    __add__ = __radd__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __matmul__ = _operator("MatMul")
    __neg__ = _operator("Neg")
    __and__ = _operator("And")
    __invert__ = _operator("Not")
    __eq__ = _operator("Equal", bool)  # type: ignore[assignment]
    __lt__ = _operator("Less", bool)
    __gt__ = _operator("Greater", bool)
    __ge__ = _operator("GreaterOrEqual", bool)


isnan = _operator("IsNaN", bool)


def where(condition: Tensor, chosen: Any, otherwise: Any) -> Tensor:
    """At least one of the two choices is a Tensor."""
    typed = chosen if isinstance(chosen, Tensor) else otherwise
    return condition.op("Where", typed.like(chosen), typed.like(otherwise), dtype=typed.dtype)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0].op("Concat", *parts[1:], axis=axis) if len(parts) > 1 else parts[0]


def _log1p(x: Tensor) -> Tensor:
    """Undoes the rounding of `1 + x`, which would otherwise swallow a tiny `x`."""
    u = x + 1
    return where(u == 1, x, u.op("Log") * (x / (u - 1)))


def namespace(graph: "Graph") -> SimpleNamespace:
    """As much of NumPy's namespace as an encoding uses, for the tensors of one graph."""
    same_names = ("abs", "cos", "exp", "log", "sin", "sqrt", "tanh")
    return SimpleNamespace(
        **{name: _operator(name.capitalize()) for name in same_names},
        add=Tensor.__add__,
        subtract=Tensor.__sub__,
        multiply=Tensor.__mul__,
        divide=Tensor.__truediv__,
        negative=Tensor.__neg__,
        power=_operator("Pow"),
        square=lambda x: x * x,
        log1p=_log1p,
        log10=lambda x: x.op("Log") / np.log(10),
        tan=lambda x: x.op("Sin") / x.op("Cos"),  # ONNX Runtime has no Tan for float64
        isnan=isnan,
        isfinite=lambda x: x.op("Abs") < np.inf,
        where=where,
        clip=_operator("Clip"),
        concatenate=concatenate,
        arange=np.arange,
        asarray=partial(graph.constant, dtype=np.float64),
    )


class Graph:
    """Names that it makes up never clash with `reserved`, the names of the user's columns."""

    def __init__(self, reserved: Collection[str]) -> None:
        self._taken = set(reserved)
        self._proto = onnx.GraphProto(name="network")

    def input(self, name: str, dtype: DTypeLike, *shape: int) -> Tensor:
        self._taken.add(name)
        self._proto.input.append(_declared(name, dtype, shape))
        return Tensor(self, name, np.dtype(dtype))

    def output(self, name: str, value: Tensor, *shape: int) -> None:
        name = self._free(name)
        self._proto.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        self._proto.output.append(_declared(name, value.dtype, shape))

    def constant(self, value: Any, dtype: DTypeLike) -> Tensor:
        array, name = np.asarray(value, dtype), self._free(f"constant{len(self._taken)}")
        self._proto.initializer.append(onnx.numpy_helper.from_array(array, name))
        return Tensor(self, name, array.dtype)

    def node(
        self, kind: str, inputs: Sequence[Tensor], dtype: DTypeLike, **attributes: Any
    ) -> Tensor:
        """The first result of an operator."""
        count = 2 if kind == "StringSplit" else 1
        names = [self._free(f"{kind}{len(self._taken)}") for _ in range(count)]
        sources = [tensor.name for tensor in inputs]
        self._proto.node.append(onnx.helper.make_node(kind, sources, names, **attributes))
        return Tensor(self, names[0], np.dtype(dtype))

    def serialize(self, metadata: Mapping[str, str]) -> bytes:
        domains = {node.domain for node in self._proto.node}
        opsets = [onnx.helper.make_opsetid(*item) for item in OPSETS.items() if item[0] in domains]
        model = onnx.helper.make_model_gen_version(
            self._proto, opset_imports=opsets, producer_name="jaxffn", producer_version=__version__
        )
        onnx.helper.set_model_props(model, dict(metadata))
        return model.SerializeToString()

    def _free(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def _type(dtype: DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, dtype: DTypeLike, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, _type(dtype), [ROWS, *shape])
