"""Activations, `glu`, and functions of floats such as `atan2`, `pow` and `hypot`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.marks import ON_CUDA
from trtparity.graph.nodes import argument, dtype_of
from trtparity.lowering.repairs.shared import formula, takes_bools, use_pytorchs_decomposition
from trtparity.quant import HALVES
from trtparity.registry import node_repair, repair

aten = torch.ops.aten

_LINEAR_FROM = 15
"""From here on, softplus is within fp32's last bit of its input anyway."""


@node_repair(aten.softplus.default, when=lambda node: argument(node, "threshold") < _LINEAR_FROM)
def softplus_with_threshold(node: Node, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    """Torch-TensorRT ignores the `threshold` of `softplus`."""
    return torch.where(x.float() * beta > threshold, x, aten.softplus(x, beta))


@repair(aten.glu.default, when=lambda node: dtype_of(node) == torch.float16)
def glu_in_float32(x: Tensor, dim: int = -1) -> Tensor:
    """Torch-TensorRT rounds the sigmoid to fp16, where it underflows long before the product does."""
    values, gates = x.chunk(2, dim)  # the builder would fuse a cast of x into its maker, and write fp32
    return (values.float() * gates.float().sigmoid()).half()


use_pytorchs_decomposition(aten.glu.default)


@repair(aten.sign.default, when=takes_bools)
def sign_of_bools(x: Tensor) -> Tensor:
    """TensorRT's `sign` takes no bools."""
    return x.clone()


def _floats(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) else float(x)


@formula(aten.signbit.default)
def _is_negative(x: Any) -> Any:
    """True for -0 too."""
    return (x < 0) | (1 / _floats(x) < 0) if isinstance(x, Tensor) else torch.tensor(math.copysign(1, x) < 0)


def _ignoring_nan(pick: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: torch.where(a != a, b, torch.where(b != b, a, pick(a, b)))


formula(aten.fmax.default)(_ignoring_nan(torch.maximum))
formula(aten.fmin.default)(_ignoring_nan(torch.minimum))
formula(aten.copysign.Tensor)(lambda x, sign: _floats(x).abs() * (1 - 2 * _is_negative(sign).float()))
formula(aten.exp2.default)(lambda x: 2.0 ** _floats(x))


@formula(aten.hypot.default)
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Without squaring either operand, which could overflow."""
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    ratio = torch.where(large == small, 1.0, small / large)
    is_infinite = a.isinf() | b.isinf()  # even beside a NaN
    return torch.where(is_infinite, math.inf, large * (1 + ratio * ratio).sqrt())


@formula(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@node_repair(
    aten.atan2.default,
    when=lambda node: all(dtype_of(each) in (torch.float32, *HALVES) for each in node.args),
)
def decompose_atan2(node: Node, y: Tensor, x: Tensor) -> Tensor:
    """Torch-TensorRT's `atan2` treats -0 as 0, and gives NaN for two infinities."""
    rise, run = y.float().abs(), x.float().abs()
    angle = torch.where(rise == run, rise.sign(), rise / run).atan()
    angle = torch.where(_is_negative(x), math.pi - angle, angle)
    return torch.where(_is_negative(y), -angle, angle).to(dtype_of(node))


def _takes_a_root(node: Node) -> bool:
    """Eager's fp16 kernel for the CPU has no such shortcut."""
    has_a_shortcut = dtype_of(node) != torch.float16 or ON_CUDA in node.meta
    return node.args[1] in (0.5, -0.5) and has_a_shortcut


@node_repair(aten.pow.Tensor_Scalar, when=_takes_a_root)
def pow_as_sqrt(node: Node, x: Tensor, exponent: float) -> Tensor:
    """Eager computes the powers 0.5 and -0.5 by `sqrt`, which differs from `pow` at -0 and -inf."""
    root = x.float().sqrt()
    return (root if exponent > 0 else root.reciprocal()).to(dtype_of(node))
