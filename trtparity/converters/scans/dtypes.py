"""The dtype rules of every scan: what is refused, what is accumulated, and what is returned."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from trtparity.converters import dtype_widening
from trtparity.converters.net import Net, Tensor
from trtparity.graph.nodes import argument
from trtparity.graph.views import users_behind_views

aten = torch.ops.aten

# These pick one of their inputs, so they take any dtype and never overflow it.
_SELECTING = (aten.cummax.default, aten.cummin.default)
_SCANS = (*_SELECTING, aten.cumsum.default, aten.cumprod.default)
_WIDE = {torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}


def _values(node: Any) -> torch.Tensor:
    result = node.meta["val"]
    values: torch.Tensor = result if isinstance(result, torch.Tensor) else result[0]
    return values


def readers_of(node: Node, index: int) -> list[Node]:
    """The nodes that unpack one of `node`'s several results."""
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == index]


def _value_nodes(node: Node) -> list[Node]:
    return readers_of(node, 0) if node.target in _SELECTING else [node]


def _is_empty(shape: Any) -> bool:
    return any(isinstance(size, int) and size == 0 for size in shape)


def _refuse_result(node: Node) -> str | None:
    """TensorRT holds uint8 and int16 in a wider type, which a cast or, for uint8, a scan reads as well."""
    dtype, users = _values(node).dtype, users_behind_views(node)
    if dtype == torch.uint8 and all(user.target in _SCANS or user.op == "output" for user in users):
        return None
    casts = [_values(user).dtype for user in users if user.target is aten._to_copy.default]
    if dtype == torch.int16 and len(casts) == len(users) and _WIDE.issuperset(casts):
        return None
    return dtype_widening.refuse_result(node)


def check_scan(node: Node, settings: Any) -> str | None:
    x: Any = node.args[0]
    values = _values(node)
    dtypes = {_values(x).dtype, values.dtype}
    if any(dtype.is_complex for dtype in dtypes):
        return "TensorRT has no complex numbers; rewrite the scan on real tensors"
    if torch.float64 in dtypes and not settings.truncate_double:
        return "TensorRT has no float64; pass truncate_double=True to compute in float32"
    if values.is_floating_point() and values.itemsize == 1:
        return "TensorRT cannot compute on 8-bit floats; cast to float16 first"
    # Export lets these through, but eager raises as soon as there is something to accumulate.
    if values.dim() and not _is_empty(values.shape):
        if node.target is aten.logcumsumexp.default and not values.is_floating_point():
            return "PyTorch's logcumsumexp takes floats only; cast to float32 first"
        if node.target not in _SELECTING and values.dtype == torch.bool:
            return "PyTorch cannot accumulate in bool; leave out dtype, and compare the result with 0"
    reasons = [dtype_widening.refuse_input(x), *map(_refuse_result, _value_nodes(node))]
    return next(filter(None, reasons), None) or dtype_widening.refuse_plain_int8(node, settings)


@dataclass(frozen=True)
class Scan:
    """The node that `net` converts. `x` is its input in the accumulator's type, with at least one axis."""

    net: Net
    x: Tensor
    shape: tuple[int, ...]
    """Of `x`; a dynamic size is a `SymInt`."""
    axis: int
    result: torch.dtype

    @staticmethod
    def begin(net: Net, x: Tensor) -> Scan:
        values = _values(net.node)
        result = torch.float32 if values.dtype == torch.float64 else values.dtype
        if not isinstance(x, torch.Tensor) and net.dtype(x) == torch.float8_e4m3fn:  # no cast takes FP8
            x = net.add("dequantize", x, net.scalar(1.0, torch.float32, 0), net.type(torch.float32))
        # Eager casts to the result's dtype before it accumulates. Narrow integers can wrap at the end.
        if result.is_floating_point or result == torch.bool:
            x = net.tensor(x, result)
        x = net.tensor(x, torch.float32 if result.is_floating_point else torch.int64)
        if not values.dim():
            return Scan(net, net.reshape(x, [1]), (1,), 0, result)
        return Scan(net, x, tuple(values.shape), argument(net.node, "dim") % values.dim(), result)

    @property
    def is_empty(self) -> bool:
        return _is_empty(self.shape)

    def shaped(self, x: Tensor) -> Tensor:
        """Drops the axis that a 0-d input was given."""
        return x if _values(self.net.node).dim() else self.net.reshape(x, [])

    def finish(self, total: Tensor) -> Tensor:
        """The accumulated values in the node's dtype. Narrow integers wrap."""
        net, total = self.net, self.shaped(total)
        is_narrow = not self.result.is_floating_point and self.result not in (torch.int64, torch.bool)
        if is_narrow and net.node.target not in _SELECTING:
            total = net.wrap(total, self.result)
        users = [user for each in _value_nodes(net.node) for user in each.users]
        if self.result != torch.uint8 and users and all(user.op == "output" for user in users):
            return net.cast(total, self.result)
        return dtype_widening.store(net, total, self.result)
