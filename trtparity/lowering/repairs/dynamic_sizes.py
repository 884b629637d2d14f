"""Ops that Torch-TensorRT converts only where the sizes that they meet are static."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, dtype_of, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.quant import HALVES
from trtparity.registry import node_repair

aten = torch.ops.aten

_SPLITS = (aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default)


def _splits_a_dynamic_axis(node: Node) -> bool:
    return is_dynamic(value_of(node.args[0]).shape[argument(node, "dim")])


@node_repair(*_SPLITS, when=_splits_a_dynamic_axis)
@node_repair(*_SPLITS, scope="unconverted")
def split_into_slices(node: Node, x: Tensor, /, *_: Any, **__: Any) -> list[Tensor]:
    """Torch-TensorRT splits only a static axis."""
    dim = argument(node, "dim")
    ends = itertools.accumulate((each.shape[dim] for each in node.meta["val"]), initial=0)
    return [aten.slice.Tensor(x, dim, start, end) for start, end in itertools.pairwise(ends)]


def _repeats_by_a_size(node: Node) -> bool:
    counts: Any = node.args[1]
    shape = value_of(node.args[0]).shape
    return len(counts) > len(shape) if is_dynamic(*shape) else any(isinstance(each, Node) for each in counts)


@node_repair(aten.repeat.default, when=_repeats_by_a_size)
def repeat_by_broadcasting(node: Node, x: Tensor, counts: list[Any]) -> Tensor:
    """Torch-TensorRT repeats no static tensor by a dynamic count, and adds no axis to a dynamic one."""
    x = x[(None,) * (len(counts) - x.dim())]
    for dim, count in enumerate(counts):
        before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
        if statically_known_true(size == 1):
            x = x.expand([*before, count, *after])
        elif not statically_known_true(count == 1):
            x = (
                x.unsqueeze(dim)
                .expand([*before, count, size, *after])
                .reshape([*before, count * size, *after])
            )
    return x


@node_repair(aten.diagonal.default, scope="unconverted")
def gather_the_diagonal(node: Node, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Torch-TensorRT's `diagonal` takes no dynamic shape."""
    steps = torch.arange(value_of(node).shape[-1], device=x.device)
    x = x.movedim([dim1, dim2], [-2, -1])
    places = (steps + max(-offset, 0)) * x.shape[-1] + steps + max(offset, 0)
    return x.flatten(-2).index_select(-1, places)


@node_repair(torch.ops.prims.broadcast_in_dim.default, scope="unconverted")
def broadcast_by_expanding(node: Node, x: Tensor, shape: list[Any], kept: list[int]) -> Tensor:
    """Torch-TensorRT puts back a reduced axis only at static sizes."""
    for axis in sorted({*range(len(shape))} - {*kept}):
        x = x.unsqueeze(axis)
    return x.expand(shape)


def _mixes_types_in_a_range(node: Node) -> bool:
    start, end, *step = (each.meta["val"] if isinstance(each, Node) else each for each in node.args)
    are_plain = all(type(each) is int for each in (start, *step)) and not isinstance(end, torch.SymFloat)
    return bool(node.all_input_nodes) and (not are_plain or dtype_of(node) in HALVES)


@node_repair(aten.arange.start_step, when=_mixes_types_in_a_range)
def count_from_zero(node: Node, start: Any, end: Any, step: Any = 1, **_: Any) -> Tensor:
    """Torch-TensorRT counts a dynamic range in one type, which may hold neither its step nor its length."""
    wanted = value_of(node)
    return (torch.arange(wanted.shape[0], device=wanted.device) * step + start).to(wanted.dtype)


@node_repair(
    aten._cdist_forward.default, when=lambda node: 0 < argument(node, "p") < math.inf, scope="unconverted"
)
def measure_all_pairs(node: Node, first: Tensor, second: Tensor, p: float, mode: Any) -> Tensor:
    """Torch-TensorRT's `cdist` takes no dynamic shape."""
    return (first.unsqueeze(-2) - second.unsqueeze(-3)).abs().pow(p).sum(-1).pow(1 / p)


@node_repair(aten.glu.default, scope="unconverted")
def gate_one_half_by_the_other(node: Node, x: Tensor, dim: int = -1) -> Tensor:
    """Torch-TensorRT's `glu` takes no dynamic shape."""
    dim %= x.dim()
    halves = x.reshape([*x.shape[:dim], 2, *value_of(node).shape[dim:]])
    return halves.select(dim, 0) * halves.select(dim, 1).sigmoid()
