"""Repairs and stand-ins that are one formula of ops which Torch-TensorRT converts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity.graph.marks import ON_CUDA
from trtparity.graph.nodes import dtype_of
from trtparity.lowering.repairs.ordering import compare_all
from trtparity.lowering.repairs.positions import positions
from trtparity.quant import HALVES
from trtparity.registry import node_repair

aten = torch.ops.aten


def _floats(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) else float(x)


def _is_negative(x: Any) -> Any:
    """Also of -0."""
    return (x < 0) | (1 / _floats(x) < 0) if isinstance(x, Tensor) else torch.tensor(math.copysign(1, x) < 0)


def _ignoring_nan(pick: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: torch.where(a != a, b, torch.where(b != b, a, pick(a, b)))


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    """Without squaring either operand, which could overflow."""
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    ratio = torch.where(large == small, 1.0, small / large)
    return torch.where(
        a.isinf() | b.isinf(), math.inf, large * (1 + ratio * ratio).sqrt()
    )  # even beside a NaN


def _plus(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    cast = float if product.is_floating_point() else int
    return product * cast(alpha) + (x * cast(beta) if beta else 0)


def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


def _isin(x: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = compare_all(torch.eq, candidates.reshape(-1), x).any(-1)
    return found.logical_not() if invert else found


def _diagonal_scatter(x: Tensor, source: Tensor, *diagonal: Any, **named: Any) -> Tensor:
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape).diagonal(*diagonal, **named)
    return x.reshape(-1).scatter(0, places.reshape(-1), source.reshape(-1).to(x.dtype)).reshape(x.shape)


def _std_mean(x: Tensor, dim: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = aten.var_mean.correction(x, dim, **options)
    return variance.sqrt(), mean


def _unpool(x: Tensor, places: Tensor, sizes: list[Any], *_: Any) -> Tensor:
    axis = x.dim() - len(sizes)
    zeros = x.new_zeros([*x.shape[:axis], math.prod(sizes)])
    return zeros.scatter(axis, places.flatten(axis), x.flatten(axis)).unflatten(axis, sizes)


def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two middle elements, or the first NaN."""
    rows = torch.atleast_1d(x)
    middle, is_nan = (
        rows.sort(dim=dim, stable=True)[1].narrow(dim, (rows.shape[dim] - 1) // 2, 1),
        rows != rows,
    )
    first_nan = positions(rows, dim).where(is_nan, rows.shape[dim]).amin(dim, keepdim=True)
    place = first_nan.where(is_nan.any(dim, keepdim=True), middle)
    results = rows.gather(dim, place), place
    return results if keepdim and x.dim() else (results[0].squeeze(dim), place.squeeze(dim))


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.fmax.default: _ignoring_nan(torch.maximum),
    aten.fmin.default: _ignoring_nan(torch.minimum),
    aten.signbit.default: _is_negative,
    aten.copysign.Tensor: lambda x, sign: _floats(x).abs() * (1 - 2 * _is_negative(sign).float()),
    aten.hypot.default: _hypot,
    aten.exp2.default: lambda x: 2.0 ** _floats(x),
    aten.round.decimals: _round,
    aten.bitwise_not.default: lambda x: x.logical_not() if x.dtype == torch.bool else -1 - x,
    aten.vdot.default: torch.dot,
    aten.addmv.default: lambda x, a, b, beta=1, alpha=1: _plus(x, a @ b, beta, alpha),
    aten.addbmm.default: lambda x, a, b, beta=1, alpha=1: _plus(x, torch.bmm(a, b).sum(0), beta, alpha),
    aten.std_mean.correction: _std_mean,
    aten.isin.Tensor_Tensor: _isin,
    aten.take.default: lambda x, index: aten.index.Tensor(x.reshape(-1), [index]),
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.channel_shuffle.default: lambda x, groups: (
        x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
    ),
    aten.max_unpool2d.default: _unpool,
    aten.max_unpool3d.default: _unpool,
    aten.median.dim: _median,
    aten.affine_grid_generator.default: torch._decomp.decomposition_table[aten.affine_grid_generator.default],
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


@node_repair(*_FORMULAS, scope="unconverted")
def compute_by_formula(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT has no converter for these ops, but has them for their parts."""
    args = pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype in HALVES else x, args)
    result = _FORMULAS[node.target](*args, **kwargs)
    if isinstance(result, Tensor):
        return result.to(node.meta["val"].dtype)
    return [each.to(wanted.dtype) for each, wanted in zip(result, node.meta["val"], strict=True)]


def _is_float(node: Any) -> bool:
    return dtype_of(node) in (torch.float32, *HALVES)


@node_repair(aten.atan2.default, when=lambda node: all(map(_is_float, node.args)))
def find_the_quadrant(node: Node, y: Tensor, x: Tensor) -> Tensor:
    """Torch-TensorRT takes -0 for 0, and gives NaN for two infinities."""
    rise, run = y.float().abs(), x.float().abs()
    angle = torch.where(rise == run, rise.sign(), rise / run).atan()
    angle = torch.where(_is_negative(x), math.pi - angle, angle)
    return torch.where(_is_negative(y), -angle, angle).to(dtype_of(node))


def _takes_a_root(node: Node) -> bool:
    """Eager's fp16 kernel for the CPU has no such shortcut."""
    has_a_shortcut = dtype_of(node) != torch.float16 or ON_CUDA in node.meta
    return node.args[1] in (0.5, -0.5) and has_a_shortcut


@node_repair(aten.pow.Tensor_Scalar, when=_takes_a_root)
def take_a_square_root(node: Node, x: Tensor, exponent: float) -> Tensor:
    """Eager takes a square root for these exponents, which differs from a power at -0 and -inf."""
    root = x.float().sqrt()
    return (root if exponent > 0 else root.reciprocal()).to(dtype_of(node))
