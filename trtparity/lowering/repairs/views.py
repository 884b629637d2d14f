"""Ops that move elements: splits, `cat`, pads, `repeat`, `flip`, `squeeze` and other views."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from trtparity.graph.nodes import argument, dtype_of, is_stored, packet, value_of
from trtparity.graph.sizes import example_of, is_dynamic
from trtparity.lowering.repairs.operands import NARROW_INTEGERS, WIDE_INTEGERS
from trtparity.lowering.repairs.shared import (
    formula,
    has_a_0d_operand,
    unsqueeze_0d_operands,
    write_int8_in_int32,
    writes_an_int8_constant,
)
from trtparity.registry import node_repair

aten = torch.ops.aten

_SPLITS = (aten.split.Tensor, aten.split.sizes, aten.split_with_sizes.default)


def _splits_a_dynamic_axis(node: Node) -> bool:
    return is_dynamic(value_of(node.args[0]).shape[argument(node, "dim")])


@node_repair(*_SPLITS, when=_splits_a_dynamic_axis)
@node_repair(*_SPLITS, scope="unconverted")
def split_as_slices(node: Node, x: Tensor, /, *_: Any, **__: Any) -> list[Tensor]:
    """Torch-TensorRT cannot split along a dynamic axis."""
    dim = argument(node, "dim")
    ends = itertools.accumulate((each.shape[dim] for each in node.meta["val"]), initial=0)
    return [aten.slice.Tensor(x, dim, start, end) for start, end in itertools.pairwise(ends)]


formula(aten.unsafe_split.Tensor)(aten.split.Tensor)
formula(aten.unsafe_split_with_sizes.default)(aten.split_with_sizes.default)


@node_repair(aten.cat.default, scope="unconverted")
def cat_without_empty_vectors(node: Node, parts: list[Tensor], dim: int = 0) -> Tensor:
    """Torch-TensorRT does not skip an empty vector beside other ranks, such as a new dynamic KV cache."""
    return torch.cat([each.to(dtype_of(node)) for each in parts if each.dim() == value_of(node).dim()], dim)


node_repair(aten.cat, aten.constant_pad_nd, when=writes_an_int8_constant)(write_int8_in_int32)


def _joins_an_unstorable_constant(node: Node) -> bool:
    parts: Any = node.args[0]
    others = [each for each in parts if dtype_of(each) != dtype_of(node)]
    return any(is_stored(each) and dtype_of(each) in (torch.float64, *NARROW_INTEGERS) for each in others)


@node_repair(aten.cat.default, when=_joins_an_unstorable_constant)
def promote_cat_constants(node: Node, parts: list[Tensor], dim: int = 0) -> Tensor:
    """Torch-TensorRT casts a constant inside the engine, and TensorRT has no constants of this type."""
    return torch.cat([each.to(dtype_of(node)) for each in parts], dim)


def _pads_with_a_long_number(node: Node) -> bool:
    value = argument(node, "value")
    return dtype_of(node) in WIDE_INTEGERS and not isinstance(value, Node) and abs(value) > 2**24


@node_repair(aten.constant_pad_nd, when=_pads_with_a_long_number)
def pad_with_large_integer(node: Node, x: Tensor, pad: list[int], value: float) -> Tensor:
    """TensorRT's fill value is a float32, which is exact only up to 2**24."""
    return aten.constant_pad_nd(x - int(value), pad, 0) + int(value)


def _is_stretched(old: Any, new: Any) -> bool:
    """Export guards on this, so what holds for the example holds for every size."""
    return bool(example_of(old) == 1 and example_of(new) != 1)


def _misjudges_an_expanded_axis(node: Node) -> bool:
    targets: Any = node.args[1]
    axes = zip(*map(reversed, (value_of(node.args[0]).shape, value_of(node).shape, targets)), strict=False)
    return any(
        _is_stretched(old, new) if is_dynamic(old) else old != 1 and isinstance(target, Node)
        for old, new, target in axes
    )


@node_repair(aten.expand.default, when=_misjudges_an_expanded_axis)
def expand_only_unit_axes(node: Node, x: Tensor, sizes: list[Any], **_: Any) -> Tensor:
    """Torch-TensorRT broadcasts every static axis whose new size is dynamic, and never a dynamic axis."""
    sizes = list(sizes)
    for axis in range(-x.dim(), 0):
        if not is_dynamic(x.shape[axis]):
            sizes[axis] = sizes[axis] if x.shape[axis] == 1 else x.shape[axis]
        elif _is_stretched(x.shape[axis], value_of(node).shape[axis]):
            x = x.index_select(axis, torch.zeros(1, dtype=torch.int64, device=x.device))
    return x.expand(sizes)


def _misreads_a_shift(node: Node) -> bool:
    x, shifts, dims = value_of(node.args[0]), argument(node, "shifts"), argument(node, "dims")
    if is_dynamic(*x.shape) or len(node.all_input_nodes) > 1 or x.dim() == 0 or x.numel() == 0:
        return False
    sizes = [x.shape[dim] for dim in dims] or [x.numel()]
    repeats_an_axis = len({dim % x.dim() for dim in dims}) < len(dims)
    return repeats_an_axis or any(shift < -size for shift, size in zip(shifts, sizes, strict=True))


@node_repair(aten.roll.default, when=_misreads_a_shift)
def wrap_roll_shifts(node: Node, x: Tensor, shifts: list[int], dims: Any = ()) -> Tensor:
    """Torch-TensorRT ignores a negative shift that is longer than its axis, and one of two on an axis."""
    if not dims:
        return x.roll(shifts[0] % x.numel())
    totals: Counter[int] = Counter()
    for shift, dim in zip(shifts, dims, strict=True):
        totals[dim % x.dim()] += shift
    return x.roll([total % x.shape[dim] for dim, total in totals.items()], list(totals))


def _repeats_by_a_size(node: Node) -> bool:
    counts: Any = node.args[1]
    shape = value_of(node.args[0]).shape
    if is_dynamic(*shape):
        return len(counts) > len(shape)
    return any(isinstance(each, Node) for each in counts)


@node_repair(aten.repeat.default, when=_repeats_by_a_size)
def repeat_as_expand(node: Node, x: Tensor, counts: list[Any]) -> Tensor:
    """Torch-TensorRT cannot repeat a static tensor by a dynamic count, or add axes to a dynamic tensor."""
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
def diagonal_as_gather(node: Node, x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Torch-TensorRT's `diagonal` does not support dynamic shapes."""
    steps = torch.arange(value_of(node).shape[-1], device=x.device)
    x = x.movedim([dim1, dim2], [-2, -1])
    places = (steps + max(-offset, 0)) * x.shape[-1] + steps + max(offset, 0)
    return x.flatten(-2).index_select(-1, places)


@node_repair(torch.ops.prims.broadcast_in_dim.default, scope="unconverted")
def broadcast_in_dim_as_expand(node: Node, x: Tensor, shape: list[Any], kept: list[int]) -> Tensor:
    """Torch-TensorRT's `broadcast_in_dim` does not support dynamic shapes."""
    for axis in sorted({*range(len(shape))} - {*kept}):
        x = x.unsqueeze(axis)
    return x.expand(shape)


@node_repair(
    *(aten.view_copy.default, aten.permute_copy, aten.t_copy, aten.transpose_copy, aten.expand_copy),
    *(aten.squeeze_copy, aten.unsqueeze_copy, aten.narrow_copy, aten.slice_copy, aten.select_copy),
    *(aten.split_copy, aten.split_with_sizes_copy, aten.unbind_copy, aten.diagonal_copy),
    *(aten.alias_copy, aten.detach_copy),
    scope="unconverted",
)
def view_copy_as_view(node: Node, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT converts the view op, but not its `_copy` form. In an engine the two are the same."""
    # PyTorch has no decomposition of `slice_copy`, `select_copy` or `split_copy`; its others add a clone.
    name = packet(node).__name__.removesuffix("_copy")
    return getattr(aten, "reshape" if name == "view" else name)(*args, **kwargs)


def _squeezes_unnamed_or_dynamic_axes(node: Node) -> bool:
    shape = value_of(node.args[0]).shape
    if has_free_unbacked_symbols(shape):  # only the data tell whether such an axis goes
        return False
    if node.target is aten.squeeze.default:
        return True
    return is_dynamic(*shape) and is_dynamic(*(shape[axis] for axis in tree_leaves(argument(node, "dim"))))


@node_repair(aten.squeeze.default, when=_squeezes_unnamed_or_dynamic_axes, scope="unconverted")
@node_repair(aten.squeeze.dim, aten.squeeze.dims, when=_squeezes_unnamed_or_dynamic_axes)
def squeeze_static_axes(node: Node, x: Tensor, dim: Any = None) -> Tensor:
    """Torch-TensorRT's `squeeze` needs a `dim`, and rejects a dynamic axis."""
    named = range(x.dim()) if dim is None else tree_leaves(dim)
    static = [axis for axis in named if not is_dynamic(x.shape[axis])]
    return x.squeeze(static) if static else x


node_repair(aten.flip, aten.roll, aten.squeeze, when=has_a_0d_operand)(unsqueeze_0d_operands)


@formula(aten.channel_shuffle.default)
def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """PyTorch's decomposition branches on whether a dynamic size is 0."""
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
