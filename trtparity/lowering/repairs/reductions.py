"""`sum`, `prod`, `mean`, `max`, `min`, `argmax`, `argmin`, `any`, `all`, `std_mean` and `cdist`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import argument, dtype_of, packet, value_of
from trtparity.graph.sizes import is_at_most
from trtparity.lowering.repairs.operands import NARROW_INTEGERS
from trtparity.lowering.repairs.shared import (
    cast_bools_to_float,
    compute_in_int64,
    formula,
    has_a_0d_operand,
    takes_bools,
    takes_int32,
    unsqueeze_0d_operands,
    use_pytorchs_decomposition,
)
from trtparity.registry import node_repair

aten = torch.ops.aten


@node_repair(aten.max.dim, aten.min.dim, scope="unconverted")
def max_min_with_indices(node: Node, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Torch-TensorRT converts `max` and `min` along an axis only if the indices are unused."""
    numbers = x.int() if x.dtype == torch.bool else x
    if packet(node) is aten.max:
        return numbers.amax(dim, keepdim).to(x.dtype), numbers.argmax(dim, keepdim)
    return numbers.amin(dim, keepdim).to(x.dtype), numbers.argmin(dim, keepdim)


@node_repair(aten.argmin.default, when=lambda node: value_of(node.args[0]).is_floating_point())
def argmin_as_argmax(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Eager's `argmin` and `argmax` both pick a NaN, and a top-k layer cannot rank it at both ends."""
    return (-x).argmax(*args, **kwargs)


def _searches_a_vector_from_the_end(node: Node) -> bool:
    return value_of(node.args[0]).dim() == 1 and argument(node, "dim") == -1


@node_repair(aten.argmax.default, aten.argmin.default, when=_searches_a_vector_from_the_end)
def normalize_argmax_axis(node: Node, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """Torch-TensorRT appends an axis to a vector, so `dim=-1` then means the wrong axis."""
    return packet(node)(x, 0, keepdim)


@node_repair(
    aten.argmax,
    aten.argmin,
    aten.any,
    when=lambda node: dtype_of(node.args[0]) in NARROW_INTEGERS[1:] and dtype_of(node) not in NARROW_INTEGERS,
)
def reduce_in_float32(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """TensorRT cannot reduce uint8 or int16."""
    return packet(node)(x.float(), *args, **kwargs)


def _accumulator(node: Node) -> torch.dtype | None:
    """A float64 result gets here only under `truncate_double`."""
    return torch.float32 if dtype_of(node) == torch.float64 else dtype_of(node)


def _ignores_dtype(node: Node) -> bool:
    given, wanted = dtype_of(node.args[0]), _accumulator(node)
    counts = packet(node) is aten.sum and given == torch.bool and wanted in (torch.int32, torch.int64)
    return given not in (wanted, dtype_of(node)) and not counts


@node_repair(aten.sum, aten.prod, aten.mean, when=_ignores_dtype)
def promote_reduction(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT reduces in the input's type, not in the result's."""
    op: Any = node.target
    return op(x.to(_accumulator(node)), *args, **kwargs)


_EXTREMES = (
    *(aten.amax, aten.amin, aten.argmax, aten.argmin),
    *(aten.max.default, aten.max.dim, aten.min.default, aten.min.dim),
)
_TOTALS = (aten.sum, torch.ops.prims.sum, aten.prod, aten.mean, aten.any)

node_repair(*_EXTREMES, when=takes_bools)(cast_bools_to_float)
node_repair(*_EXTREMES, *_TOTALS, when=has_a_0d_operand)(unsqueeze_0d_operands)
node_repair(*_EXTREMES, when=takes_int32)(compute_in_int64)
node_repair(aten.prod, when=lambda node: takes_int32(node) and dtype_of(node) == torch.int32)(
    compute_in_int64
)


def _may_be_empty(node: Node) -> bool:
    return not all(is_at_most(1, size) for size in value_of(node.args[0]).shape)


@node_repair(aten.any, when=_may_be_empty)
def any_as_sum(node: Node, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    """Torch-TensorRT computes `any` as a maximum, which gives True for an empty tensor."""
    counts = x.bool() if dim == [] else x.bool().sum(dim, keepdim)
    return counts.bool().to(value_of(node).dtype)


use_pytorchs_decomposition(aten.all.default, aten.all.dim, aten.all.dims)


@formula(aten.std_mean.correction)
def _std_mean(x: Tensor, dim: Any = None, **options: Any) -> tuple[Tensor, Tensor]:
    variance, mean = aten.var_mean.correction(x, dim, **options)
    return variance.sqrt(), mean


@node_repair(
    aten._cdist_forward.default, when=lambda node: 0 < argument(node, "p") < math.inf, scope="unconverted"
)
def decompose_cdist(node: Node, first: Tensor, second: Tensor, p: float, mode: Any) -> Tensor:
    """Torch-TensorRT's `cdist` does not support dynamic shapes."""
    return (first.unsqueeze(-2) - second.unsqueeze(-3)).abs().pow(p).sum(-1).pow(1 / p)
