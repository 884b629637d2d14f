"""Ops that address memory: `as_strided`, which a static `unfold` becomes, and writes through it.

An engine's tensors have no strides, and lowering changes those of the fake ones. So these ops get their
operand's memory as a vector before any other pass runs.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.layout import dense_order, sharing_memory, with_axes_restored
from trtparity.graph.nodes import arguments_of, value_of
from trtparity.graph.sizes import example_of, fits_int32
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.driver import apply_rules
from trtparity.registry import Refusal, Stage, node_repair, rule

aten = torch.ops.aten

_READS = (aten.as_strided.default, aten.as_strided_copy.default)
_WRITE = aten.as_strided_scatter.default


def addresses_memory(node: Node) -> bool:
    return node.target in (*_READS, _WRITE)


def resolve_strides(graph: Lowering) -> None:
    """A read may reach outside of the view that it is given, so it starts from the memory's owner."""
    for node in graph.nodes(*_READS):
        x, *view = arguments_of(node).values()
        owner, is_kept = sharing_memory(x)[-1], not graph.may_rewrite(node)
        if owner is not x or is_kept:
            with suppress(Refusal):  # the view starts at a place that depends on data
                read = graph.emit(node, _from_a_copy if is_kept else _from_the_owner, owner, x, *view)
                graph.replace(node, read)
    for node in graph.nodes(aten.view.default):  # those that the decompositions kept for these ops
        node.target = aten.reshape.default
    apply_rules(Stage.REPAIR, graph, only=addresses_memory)


def _from_the_owner(owner: Tensor, x: Tensor, size: Any, stride: Any, offset: Any) -> Tensor:
    return owner.as_strided(size, stride, x.storage_offset() if offset is None else offset)


def _from_a_copy(owner: Tensor, x: Tensor, size: Any, stride: Any, offset: Any) -> Tensor:
    """For a read that the user keeps in PyTorch, where the owner may be an engine's contiguous result."""
    start = _start_in(owner, size, stride, x.storage_offset() if offset is None else offset)
    return _memory_of(owner).clone().as_strided(size, stride, start)


def _addresses(sizes: Any, strides: Any, device: torch.device | str) -> Tensor:
    addresses = torch.tensor(0, device=device)
    for size, stride in zip(sizes, strides, strict=True):
        addresses = addresses[..., None] + torch.arange(size, device=device) * stride
    return addresses


def _span(sizes: Any, strides: Any) -> Any:
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def _memory_of(x: Tensor) -> Tensor:
    """From the first element of `x` to its last, with zeros in the gaps."""
    if (order := dense_order(x.shape, x.stride())) is not None:
        return x.permute(order).reshape(-1)
    places = _addresses(x.shape, x.stride(), x.device).flatten()
    return x.new_zeros(_span(x.shape, x.stride())).scatter(0, places, x.flatten())


def _start_in(x: Tensor, size: Any, stride: Any, offset: Any) -> Any:
    """Counted from the first element of `x`. Refuses a view that has other elements than those of `x`."""
    start = 0 if offset is None else offset - x.storage_offset()
    example = [list(map(example_of, each)) for each in (x.shape, x.stride(), size, stride, [start])]
    if any(None in each for each in example):
        return start
    own_size, own_stride, size, stride, (first,) = example
    if dense_order(own_size, own_stride) is not None:
        is_inside = 0 <= first <= _span(own_size, own_stride) - _span(size, stride)
    else:
        wanted = _addresses(size, stride, "cpu") + first
        is_inside = torch.isin(wanted, _addresses(own_size, own_stride, "cpu")).all()
    if not is_inside:
        raise Refusal("its strides reach outside of the tensor that it is given; pass the whole tensor")
    return start


def _has_elements(node: Node) -> bool:
    return not statically_known_true(value_of(node).numel() == 0)


@rule(*_READS, stage=Stage.REPAIR, when=_has_elements)
def as_strided_in_storage_order(x: Tensor, size: Any, stride: Any, storage_offset: Any = None) -> Tensor:
    """Torch-TensorRT applies strides to a contiguous copy, not to the storage, and needs static shapes."""
    start, memory = _start_in(x, size, stride, storage_offset), _memory_of(x)
    order = dense_order(size, stride)
    if order is not None and statically_known_true(_span(size, stride) == memory.numel()):
        return with_axes_restored(memory.reshape([size[axis] for axis in order]), order)
    places = _addresses(size, stride, x.device) + start
    index = places.flatten().to(torch.int32 if fits_int32(memory.numel()) else torch.int64)
    return memory.index_select(0, index).reshape(size)


@rule(_WRITE, stage=Stage.REPAIR)
def as_strided_scatter_as_scatter(
    x: Tensor, source: Tensor, size: Any, stride: Any, storage_offset: Any = None
) -> Tensor:
    """Torch-TensorRT has no converter for `as_strided_scatter`, which `fill_diagonal_` becomes."""
    places = _addresses(size, stride, x.device) + _start_in(x, size, stride, storage_offset)
    written = _memory_of(x).scatter(0, places.flatten(), source.flatten().to(x.dtype))
    if (order := dense_order(x.shape, x.stride())) is None:
        return written.as_strided(x.shape, x.stride())
    return with_axes_restored(written.reshape([x.shape[axis] for axis in order]), order)


@node_repair(torch.ops.prims.copy_strided.default, scope="unconverted")
def copy_strided_as_clone(node: Node, x: Tensor, stride: Any) -> Tensor:
    """Torch-TensorRT has no converter for `copy_strided`, which ends `index_fill` on a transposed tensor."""
    return x.clone()
