"""Reads of indices and slices that are negative, open-ended or past the end."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, dtype_of, value_of
from trtparity.graph.sizes import example_of, is_dynamic
from trtparity.lowering.repairs.operands import stored_value
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten


def number_of(node: Node, name: str) -> Any:
    given = argument(node, name)
    return given.meta["val"] if isinstance(given, Node) else given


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


def from_the_start(index: Tensor | None, size: Any) -> Tensor | None:
    return None if index is None else index.long() + (index < 0).long() * size


@node_repair(aten.index.Tensor, when=_misreads_negative_indices)
def count_indices_from_the_start(node: Node, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """Torch-TensorRT misreads a negative index beside another index, or on a dynamic axis."""
    return aten.index.Tensor(x, list(map(from_the_start, indices, x.shape)))


def _selects_without_a_known_position(node: Node) -> bool:
    index, size = number_of(node, "index"), value_of(node.args[0]).shape[argument(node, "dim")]
    return is_dynamic(index) or (index < 0 and is_dynamic(size))


@node_repair(aten.select.int, when=_selects_without_a_known_position)
def select_from_the_start(node: Node, x: Tensor, dim: int, index: Any) -> Tensor:
    """TensorRT leaves a negative index on a dynamic axis undefined."""
    return x.index_select(dim, first_position(x, dim, index)).squeeze(dim)


def first_position(x: Tensor, dim: int, start: Any) -> Tensor:
    """A slice's start as a vector of one element, counted from the front."""
    first = torch.zeros(1, dtype=torch.int64, device=x.device) + (0 if start is None else start)
    if start is None or statically_known_true(start >= 0):
        return first
    return (first + (first < 0).long() * x.shape[dim]).clamp(min=0)


def _misreads_a_slice(node: Node) -> bool:
    shape, dim = value_of(node.args[0]).shape, argument(node, "dim")
    start, end, size = number_of(node, "start"), number_of(node, "end"), shape[dim]
    start, is_open = 0 if start is None else start, end is None or statically_known_true(end == sys.maxsize)
    if not is_dynamic(start, end, size):
        return False
    if not is_dynamic(start) and start < 0:  # it takes the other axes' sizes for their starts
        others = [each for axis, each in enumerate(shape) if axis != dim % len(shape)]
        return is_dynamic(*others) or not statically_known_true(start >= -size)
    if is_open:
        return False
    return not statically_known_true(end <= size) or (is_dynamic(end) and not statically_known_true(end >= 0))


@node_repair(aten.slice.Tensor, when=_misreads_a_slice)
def slice_by_position(
    node: Node, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    """Torch-TensorRT neither clamps a dynamic slice's bounds nor always counts them from the end."""
    steps = torch.arange(value_of(node).shape[dim], device=x.device)
    return x.index_select(dim, steps * step + first_position(x, dim, start))


def _reads_another_layout(node: Node) -> bool:
    x = value_of(node.args[0])
    return not x.is_contiguous() or not statically_known_true(x.storage_offset() == 0)


def _addresses(sizes: Any, strides: Any, device: torch.device) -> Tensor:
    addresses = torch.tensor(0, device=device)
    for size, stride in zip(sizes, strides, strict=True):
        addresses = addresses[..., None] + torch.arange(size, device=device) * stride
    return addresses


def _dense_order(sizes: Any, strides: Any) -> list[int] | None:
    """The axes from the outermost in memory to the innermost, if they leave no gap and do not overlap."""
    order = [axis for axis, size in enumerate(sizes) if statically_known_true(size == 1)]
    step = 1
    while rest := [axis for axis in range(len(sizes)) if axis not in order]:
        inner = next((axis for axis in rest if statically_known_true(strides[axis] == step)), None)
        if inner is None:
            return None
        order, step = [inner, *order], step * sizes[inner]
    return order


@node_repair(aten.as_strided.default, when=_reads_another_layout)
@node_repair(
    aten.as_strided.default,
    when=lambda node: not statically_known_true(value_of(node).numel() == 0),
    scope="unconverted",
)
def read_strides_in_storage_order(node: Node, x: Tensor, size: Any, stride: Any, offset: Any = None) -> Any:
    """Torch-TensorRT applies strides to a contiguous copy, not to the storage, and only to a static one."""
    layout = value_of(node.args[0])
    stored = _dense_order(layout.shape, layout.stride())
    if stored is not None and statically_known_true(layout.storage_offset() == 0):
        x, order = x.permute(stored), _dense_order(size, stride)
        if order is not None and statically_known_true(value_of(node).numel() == layout.numel()):
            return x.reshape([size[axis] for axis in order]).permute([*map(order.index, range(len(order)))])
        return x.reshape(-1)[_addresses(size, stride, x.device) + (0 if offset is None else offset)]
    start = 0 if offset is None else offset - layout.storage_offset()
    views: list[Any] = [layout.shape, layout.stride(), size, stride, [start]]
    example = [list(map(example_of, view)) for view in views]
    held = _addresses(example[0], example[1], x.device)
    wanted = _addresses(example[2], example[3], x.device) + example[4][0]
    elements = torch.full([int(max(held.max(), wanted.max())) + 1], -1, device=x.device)
    elements[held.flatten()] = torch.arange(held.numel(), device=x.device)
    if wanted.min() < 0 or (elements[wanted] < 0).any():
        raise Refusal("its strides reach outside of the view that it is given; call contiguous() first")
    if not is_dynamic(*itertools.chain(*views)):
        return x.reshape(-1)[elements[wanted]]
    span = 1 + sum((length - 1) * step for length, step in zip(*views[:2], strict=True))
    storage = x.new_zeros(span).scatter(0, _addresses(views[0], views[1], x.device).flatten(), x.flatten())
    return storage[_addresses(size, stride, x.device) + start]


@node_repair(aten.as_strided_scatter.default, scope="unconverted")
def write_strides_in_storage_order(
    node: Node, x: Tensor, source: Tensor, size: Any, stride: Any, offset: Any = None
) -> Tensor:
    """Torch-TensorRT has no converter for a write by strides, such as `fill_diagonal_`."""
    layout = value_of(node.args[0])
    order = _dense_order(layout.shape, layout.stride())
    if order is None or not statically_known_true(layout.storage_offset() == 0):
        raise Refusal("it writes by strides to a view with gaps or an offset; call contiguous() first")
    stored, places = x.permute(order), _addresses(size, stride, x.device) + (0 if offset is None else offset)
    written = stored.flatten().scatter(0, places.flatten(), source.flatten().to(x.dtype))
    return written.reshape(stored.shape).permute([*map(order.index, range(len(order)))])
