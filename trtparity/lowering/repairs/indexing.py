"""Reads by index: `index`, `select`, `slice`, `gather`, `index_select`, `take` and `embedding_bag`."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, bind_arguments, dtype_of, number_of, stored_value, value_of
from trtparity.graph.positions import first_position, from_the_start
from trtparity.graph.sizes import example_of, is_at_most, is_dynamic, largest
from trtparity.lowering.repairs.shared import (
    MOST_PAIRS,
    formula,
    has_a_0d_operand,
    unsqueeze_0d_operands,
)
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def _may_be_negative(index: Node) -> bool:
    if index.op != "get_attr":
        return dtype_of(index) != torch.bool
    with unset_fake_temporarily():
        return bool((stored_value(index) < 0).any())


def _misreads_negative_indices(node: Node) -> bool:
    indices: Any = node.args[1]
    if any(dtype_of(each) == torch.bool for each in indices):
        return False
    given = [(each, size) for each, size in zip(indices, value_of(node.args[0]).shape, strict=False) if each]
    return any((len(given) > 1 or is_dynamic(size)) and _may_be_negative(each) for each, size in given)


@node_repair(aten.index.Tensor, when=_misreads_negative_indices)
def normalize_negative_indices(node: Node, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Torch-TensorRT misreads a negative index beside another index, or on a dynamic axis."""
    return aten.index.Tensor(x, list(map(from_the_start, indices, x.shape)))


def _selects_without_a_known_position(node: Node) -> bool:
    index, size = number_of(node, "index"), value_of(node.args[0]).shape[argument(node, "dim")]
    return is_dynamic(index) or (index < 0 and is_dynamic(size))


@node_repair(aten.select.int, when=_selects_without_a_known_position)
def select_as_gather(node: Node, x: Tensor, dim: int, index: Any) -> Tensor:
    """TensorRT's result is undefined for a negative index on a dynamic axis."""
    return x.index_select(dim, first_position(x, dim, index)).squeeze(dim)


def _is_out_of_bounds(start: int | None, end: int | None, size: int | None) -> bool:
    """Whether a slice starts or ends before its axis, or starts after its own end."""
    if size is None:
        return False
    first, last = (each + size if each < 0 else each for each in (start or 0, size if end is None else end))
    return not 0 <= first <= min(last, size)


def _has_static_bounds_outside(node: Node) -> bool:
    size = value_of(node.args[0]).shape[argument(node, "dim")]
    bounds = number_of(node, "start"), number_of(node, "end"), size
    return not is_dynamic(*bounds) and _is_out_of_bounds(*bounds)


@node_repair(aten.slice.Tensor, when=_has_static_bounds_outside)
def clamp_slice_bounds(
    node: Node, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    """Torch-TensorRT wraps a bound that lies before the axis around, where Python clamps it."""
    start, end, _ = slice(start, end).indices(x.shape[dim])
    return aten.slice.Tensor(x, dim, start, max(start, end), step)


def _misreads_a_slice(node: Node) -> bool:
    shape, dim = value_of(node.args[0]).shape, argument(node, "dim")
    start, end, size = number_of(node, "start"), number_of(node, "end"), shape[dim]
    start, is_open = 0 if start is None else start, end is None or statically_known_true(end == sys.maxsize)
    if not is_dynamic(start, end, size):
        return False
    if _is_out_of_bounds(*map(example_of, (start, end, size))):  # export guards on which side a bound is
        return True
    is_from_the_end = not is_dynamic(start) and start < 0
    if is_from_the_end and not is_at_most(-start, size):
        return True
    has_a_static_end = not is_open and not is_dynamic(end) and end >= 0
    others = [each for axis, each in enumerate(shape) if axis != dim % len(shape)]
    if is_dynamic(*others) and (is_from_the_end or (is_dynamic(start) and has_a_static_end)):
        return True  # Torch-TensorRT then takes their size of -1 for a bound
    if is_open:
        return False
    return not statically_known_true(end <= size) or (is_dynamic(end) and not is_at_most(0, end))


@node_repair(aten.slice.Tensor, when=_misreads_a_slice)
def slice_as_gather(
    node: Node, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Torch-TensorRT does not clamp a dynamic slice's bounds, and misreads some negative ones."""
    steps = torch.arange(value_of(node).shape[dim], device=x.device)
    return x.index_select(dim, steps * step + first_position(x, dim, start))


node_repair(aten.gather, aten.index_select, when=has_a_0d_operand)(unsqueeze_0d_operands)


@formula(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    """PyTorch's decomposition reads a 0-d index as a Python number."""
    return aten.index.Tensor(x.reshape(-1), [index])


def _uses_only_the_bags(node: Node) -> bool:
    return all(user.args[1] == 0 for user in node.users)


def _is_miscomputed(node: Node) -> bool:
    has_options = argument(node, "include_last_offset") or argument(node, "per_sample_weights") is not None
    return has_options or argument(node, "padding_idx") >= 0 or dtype_of(node.args[0]) != torch.float32


def _common_length(node: Any, offsets: Tensor, count: Any) -> Any:
    """The length of every bag, where they are known to have the same, as the rows of a matrix do."""
    source, bags = node.args[2], offsets.shape[0]
    if argument(node, "include_last_offset"):
        bags -= 1
    if is_constant(offsets) and len(offsets) > 1:
        length = int(offsets[1])
        is_even = torch.equal(offsets.long(), torch.arange(len(offsets)) * length)
    elif source.target is aten.arange.start_step and source.args[0] == 0 and len(source.args) > 2:
        length, is_even = getattr(source.args[2], "meta", {"val": source.args[2]})["val"], True
    else:
        return None
    return length if is_even and statically_known_true(bags * length == count) else None


@node_repair(aten._embedding_bag.default, when=_uses_only_the_bags)
@node_repair(
    aten._embedding_bag.default,
    aten._embedding_bag_forward_only.default,
    when=_uses_only_the_bags,
    scope="unconverted",
)
def embedding_bag_as_gather(
    node: Node, table: Tensor, indices: Tensor, offsets: Tensor, /, *args: Any
) -> Any:
    """Torch-TensorRT ignores `padding_idx`, drops the last bag, and rejects frozen or 16-bit tables."""
    given = bind_arguments(node.target, (table, indices, offsets, *args), {})
    mode, padding, weights = given["mode"], given["padding_idx"], given["per_sample_weights"]
    count, width, bags = indices.shape[0], table.shape[1], node.meta["val"][0].shape[0]
    rows = aten.embedding(table, indices).float()
    if weights is not None:
        rows = rows * weights.float()[:, None]
    is_member = indices != padding
    if length := _common_length(node, offsets, count):
        rows, is_member = rows.reshape(bags, length, width), is_member.reshape(bags, length)
    elif largest(bags) * largest(count) * width <= MOST_PAIRS:
        places = torch.arange(count, device=table.device)
        ends = torch.cat([offsets.long(), places.new_zeros(1) + count])[1 : bags + 1]
        is_member = is_member & (places >= offsets[:bags, None]) & (places < ends[:, None])
    elif not _is_miscomputed(node):
        return aten._embedding_bag(table, indices, offsets, *args)  # Torch-TensorRT loops over the bags
    else:
        raise Refusal("there are too many bags to compare each with each index; pass them as a padded matrix")
    sizes = is_member.float().sum(1, keepdim=True)
    if mode == _MAX:
        result = torch.where(sizes > 0, torch.where(is_member[..., None], rows, -math.inf).amax(1), 0.0)
    else:
        result = torch.where(is_member[..., None], rows, 0.0).sum(1)
        if mode == _MEAN:
            result = result / torch.where(sizes > 0, sizes, 1.0)
    return result.to(table.dtype), None, None, None
