"""What the ONNX translations are written with. A translation takes a `Graph`, and then its torch op's arguments."""

from collections.abc import Callable
from typing import Any, Protocol

Value = Any  # a tensor in the graph being built

FLOAT, INT64, HALF, DOUBLE = 1, 7, 10, 11  # as ONNX numbers them


class Graph(Protocol):
    """`op.Name(*inputs, **attributes)` adds an ONNX operator. An input may be a Python number or a list of them."""

    opset: int

    def __getattr__(self, name: str) -> Callable[..., Value]: ...

    def is_double(self, value: Value) -> bool: ...

    def call(self, function: Any, *inputs: Value) -> tuple[Value, ...]:
        """Adds a function of ONNX Script."""


def vector(op: Graph, *sizes: int | Value) -> Value:
    """One int64 tensor of numbers, each of which may be known only when the graph runs."""
    return op.Concat(*[op.Reshape(size, [1]) for size in sizes], axis=0)


def size_of(op: Graph, value: Value, axis: int) -> Value:
    return op.Gather(op.Shape(value), axis, axis=0)


def columns(op: Graph, rows: Value, start: int, stop: int) -> Value:
    return op.Slice(rows, [start], [stop], [-1])


def nonzero(op: Graph, mask: Value) -> Value:
    return op.Squeeze(op.NonZero(mask), [0])


def finite_rows(op: Graph, rows: Value, axis: int) -> Value:
    """Whether all values along the last axis, which is `axis`, are finite."""
    return op.Not(op.IsNaN(op.ReduceSum(op.Sub(rows, rows), [axis], keepdims=0)))
