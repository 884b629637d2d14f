"""Integers that Torch-TensorRT passes through a type too narrow for them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import argument, dtype_of, is_integral, packet, value_of
from trtparity.lowering.repairs import operands
from trtparity.lowering.repairs.operands import POINTWISE
from trtparity.registry import node_repair, repair

aten = torch.ops.aten

_WIDE = (torch.int32, torch.int64)


@repair(aten.where.self, when=lambda node: dtype_of(node) == torch.int64)
def select_in_int64(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    """Torch-TensorRT selects integers in int32."""
    rank = max(condition.dim(), then.dim(), otherwise.dim())
    # With all the axes, so that it also widens an index, which is int32 in the engine.
    chosen = condition.bool().long()[(None,) * (rank - condition.dim())]
    return then.long() * chosen + otherwise.long() * (1 - chosen)


def _is_beyond_int32(operand: Any) -> bool:
    return isinstance(operand, int) and not -(2**31) <= operand < 2**31


@node_repair(*POINTWISE, when=lambda node: any(map(_is_beyond_int32, node.args)))
def widen_numbers(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT makes an int32 of every whole number."""
    dtype, result = operands.computing_dtype(node), value_of(node)
    if not is_integral(dtype):
        return operands.call_with(node, lambda x: float(x) if isinstance(x, int) else x, args, kwargs)

    def as_tensor(x: Any) -> Any:
        is_number = isinstance(x, int)
        return torch.full([1] * result.dim(), x, device=result.device).to(dtype) if is_number else x

    op = aten.clamp if packet(node) is aten.hardtanh else packet(node)
    return op(*map(as_tensor, args), **kwargs)


@node_repair(
    *(aten.neg, aten.amax, aten.amin, aten.argmax, aten.argmin),
    *(aten.max.default, aten.max.dim, aten.min.default, aten.min.dim, aten.prod),
    when=lambda node: (
        dtype_of(node.args[0]) == torch.int32
        and (packet(node) is not aten.prod or dtype_of(node) == torch.int32)
    ),
)
def compute_in_int64(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT computes this op of int32 in float32, which is exact only up to 2**24."""
    result = packet(node)(x.long(), *args, **{key: each for key, each in kwargs.items() if key != "dtype"})
    return (result[0].int(), result[1]) if isinstance(result, tuple) else result.to(dtype_of(node))


@node_repair(aten.floor, aten.ceil, aten.round, when=lambda node: dtype_of(node) in _WIDE)
def skip_rounding(node: Node, x: Tensor) -> Tensor:
    """TensorRT rounds only floats."""
    return x + 0


@node_repair(aten.isinf, when=lambda node: dtype_of(node.args[0]) in (torch.int64, torch.uint8, torch.bool))
def look_for_infinity_in_floats(node: Node, x: Tensor) -> Tensor:
    """TensorRT looks for infinities only in floats."""
    return x.float().isinf()


@node_repair(
    aten.remainder,
    aten.fmod,
    aten.div,
    when=lambda node: dtype_of(node) in _WIDE and operands.truncates(node),
)
def divide_without_overflow(node: Node, a: Any, b: Any, /, **_: Any) -> Tensor:
    """Torch-TensorRT takes a quotient's sign from the product of the operands, which overflows."""
    a, b = (each.to(dtype_of(node)) if isinstance(each, Tensor) else each for each in (a, b))
    quotient = aten.div.Tensor_mode(a, b, rounding_mode="floor")
    if packet(node) is not aten.remainder:
        quotient = quotient + ((quotient < 0) & (quotient * b != a)).to(quotient.dtype)
    return quotient if packet(node) is aten.div else a - quotient * b


def _pads_with_a_long_number(node: Node) -> bool:
    value = argument(node, "value")
    return dtype_of(node) in _WIDE and not isinstance(value, Node) and abs(value) > 2**24


@node_repair(aten.constant_pad_nd, when=_pads_with_a_long_number)
def pad_with_zeros_and_shift(node: Node, x: Tensor, pad: list[int], value: float) -> Tensor:
    """TensorRT pads with a float32."""
    return aten.constant_pad_nd(x - int(value), pad, 0) + int(value)


def _fills_through_int32(node: Node) -> bool:
    sizes: Any = node.args[0]
    is_computed = any(isinstance(each, Node) for each in sizes)
    return isinstance(node.args[1], Node) or (is_computed and _is_beyond_int32(node.args[1]))


@node_repair(aten.full.default, when=_fills_through_int32)
def fill_by_broadcasting(node: Node, sizes: list[Any], value: Any, **_: Any) -> Tensor:
    """Torch-TensorRT fills with no dynamic size, and a dynamic shape only with an int32."""
    zero = torch.zeros([1] * len(sizes), dtype=torch.int64, device=value_of(node).device)
    return (zero + value).to(dtype_of(node)).expand(sizes)
