"""Bitwise ops of integers. TensorRT has them only for bools, so they become arithmetic in int64."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import is_integral, packet, value_of
from trtparity.lowering.repairs.operands import wrapped
from trtparity.lowering.repairs.shared import formula
from trtparity.registry import node_repair

aten = torch.ops.aten

_LEFT_SHIFTS = (aten.__lshift__, aten.bitwise_left_shift)
_RIGHT_SHIFTS = (aten.__rshift__, aten.bitwise_right_shift)


def _widened(x: Any, like: Tensor) -> Any:
    """A tensor in int64; or a number, as the result's type holds it."""
    if isinstance(x, torch.SymInt):
        return torch.zeros((), dtype=torch.int64, device=like.device) + x
    return x.to(like.dtype).long() if isinstance(x, Tensor) else int(torch.tensor(x).to(like.dtype))


def _masked(x: Tensor, mask: int) -> Tensor | None:
    """`x & mask`, where the mask's ones, or its zeros, are one run."""
    if mask < 0:
        return None if (rest := _masked(x, ~mask)) is None else x - rest
    lowest = mask & -mask
    beyond = mask + lowest
    if beyond & (beyond - 1) or beyond >= 2**63:
        return None
    if mask == 0:
        return x * 0
    return x % beyond if lowest == 1 else x % beyond - x % lowest


def _common_bits(a: Any, b: Any, like: Tensor) -> Tensor:
    """`a & b`, looked up in a table for each pair of hexadecimal digits."""
    if isinstance(a, int):
        a, b = b, a
    if isinstance(b, int) and (result := _masked(a, b)) is not None:
        return result
    count, digits = 2 * like.itemsize, torch.arange(16, device=like.device)
    places = 16 ** torch.arange(count, device=like.device)
    b = torch.tensor(b, device=like.device) if isinstance(b, int) else b
    first, second = (x[..., None] // places % 16 for x in (a, b))
    common = aten.embedding((digits[:, None] & digits).reshape(-1, 1).int(), first * 16 + second).squeeze(-1)
    signs = (common >= 8).long() * (places == places[-1]) * 16  # the highest bit counts negatively
    return ((common - signs) * places).sum(-1)


@node_repair(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, scope="unconverted")
def bitwise_as_arithmetic(node: Node, a: Any, b: Any) -> Tensor:
    """TensorRT has `and`, `or` and `xor` only for bools."""
    like = value_of(node)
    if like.dtype == torch.bool:
        a, b = (torch.as_tensor(x, device=like.device) for x in (a, b))
        return getattr(torch, packet(node).__name__.replace("bitwise", "logical"))(a, b)
    a, b = _widened(a, like), _widened(b, like)
    common = _common_bits(a, b, like)
    if packet(node) is aten.bitwise_and:
        return common.to(like.dtype)
    only_in_a = -common + a
    if packet(node) is aten.bitwise_or:
        return (only_in_a + b).to(like.dtype)
    return (only_in_a + (-common + b)).to(like.dtype)


@node_repair(
    *_LEFT_SHIFTS, *_RIGHT_SHIFTS, when=lambda node: is_integral(value_of(node).dtype), scope="unconverted"
)
def shift_as_arithmetic(node: Node, x: Any, count: Any) -> Tensor:
    """TensorRT has no bit shifts."""
    like = value_of(node)
    bits = 8 * like.itemsize
    x, count = (torch.as_tensor(_widened(each, like), device=like.device) for each in (x, count))
    # As in eager, a count that is negative or too large shifts all bits out.
    count = torch.where((count < 0) | (count > bits), bits, count)

    def looked_up(values: list[int]) -> Tensor:
        return aten.embedding(torch.tensor(values, device=like.device)[:, None], count).squeeze(-1)

    if packet(node) in _LEFT_SHIFTS:
        return wrapped(x * looked_up([*(2**n for n in range(bits - 1)), -(2 ** (bits - 1)), 0]), like.dtype)
    result = x // looked_up([2 ** min(n, 62) for n in range(bits + 1)])
    return torch.where(count > 62, -(x < 0).long(), result).to(like.dtype)


formula(aten.bitwise_not.default)(lambda x: x.logical_not() if x.dtype == torch.bool else -1 - x)
