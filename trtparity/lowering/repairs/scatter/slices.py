"""Writes of whole slices: `slice_scatter`, `index_copy` and `diagonal_scatter`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, dtype_of, number_of, value_of
from trtparity.graph.positions import first_position, positions
from trtparity.graph.sizes import is_at_most, is_dynamic
from trtparity.lowering.repairs.shared import (
    formula,
    has_a_0d_operand,
    unsqueeze_0d_operands,
    write_int8_in_int32,
    writes_an_int8_constant,
    writes_more_than_its_axis_holds,
)
from trtparity.registry import node_repair

aten = torch.ops.aten


def has_dynamic_bounds(node: Node) -> bool:
    """Whether a pass of Torch-TensorRT's would turn the node into a scatter before the repairs run."""
    return node.target is aten.slice_scatter.default and any(isinstance(each, Node) for each in node.args[3:])


def _may_update_in_place(node: Node) -> bool:
    """Torch-TensorRT takes any engine input of this shape for a KV cache."""
    shape = value_of(node).shape
    return len(shape) == 4 and argument(node, "dim") == 2 and not is_dynamic(*shape)


def _would_overwrite_its_input(node: Node) -> bool:
    x: Any = node.args[0]
    is_read_again = x.op == "placeholder" or (x.op != "get_attr" and len(x.users) > 1)
    return _may_update_in_place(node) and is_read_again


@node_repair(aten.slice_scatter.default, aten.index_copy.default, when=_would_overwrite_its_input)
def write_out_of_place(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Torch-TensorRT takes this input for a KV cache and overwrites it, unless the axis is negative."""
    if node.target is aten.index_copy.default:
        return x.index_copy(-2, *args[1:])
    return x.slice_scatter(args[0], -2, *args[2:], **kwargs)


def _miswrites_a_slice(node: Node) -> bool:
    size = value_of(node).shape[argument(node, "dim")]
    start, end = number_of(node, "start"), number_of(node, "end")
    if has_dynamic_bounds(node):
        return True  # Torch-TensorRT's pass misreads negative axes and starts, and skips chained writes
    if is_dynamic(size):
        return end is None or min(start or 0, end) < 0 or not is_at_most(end, size)
    is_past_an_end = any(each is not None and abs(each) > size for each in (start, end))
    return is_past_an_end or (_may_update_in_place(node) and argument(node, "step") != 1)


@node_repair(aten.slice_scatter.default, when=_miswrites_a_slice)
@node_repair(aten.slice_scatter.default, scope="unconverted")
def slice_scatter_as_scatter(
    node: Node, x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    """Torch-TensorRT's `slice_scatter` does not normalize its bounds, and ignores the step in a KV cache."""
    if statically_known_true(source.shape[dim] == x.shape[dim]):
        return source.to(x.dtype)
    index = positions(source, dim) * step + first_position(x, dim, start)
    return x.scatter(dim, index.expand(source.shape), source.to(x.dtype))


def _miscopies_to_indices(node: Node) -> bool:
    is_misread = argument(node, "dim") < 0 or is_dynamic(*value_of(node.args[3]).shape)
    return is_misread or writes_more_than_its_axis_holds(node)


@node_repair(aten.index_copy.default, when=_miscopies_to_indices)
@node_repair(aten.index_copy.default, scope="unconverted")
def index_copy_as_scatter(node: Node, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Torch-TensorRT's `index_copy` uses only one index on a negative axis, and needs a static source."""
    whole, source = torch.atleast_1d(x, source)
    places = index.reshape([-1 if axis == dim % whole.dim() else 1 for axis in range(whole.dim())])
    return whole.scatter(dim, places.expand(source.shape), source).reshape(x.shape)


node_repair(aten.slice_scatter, aten.index_copy, when=writes_an_int8_constant)(write_int8_in_int32)
node_repair(aten.index_copy, when=has_a_0d_operand)(unsqueeze_0d_operands)


@node_repair(aten.slice_scatter, when=lambda node: dtype_of(node.args[1]) != dtype_of(node))
def cast_slice_scatter_source(node: Node, x: Tensor, source: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """Torch-TensorRT's `slice_scatter` does not cast the source to the destination's type."""
    return aten.slice_scatter.default(x, source.to(x.dtype), *args, **kwargs)


@formula(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, *diagonal: Any, **named: Any) -> Tensor:
    places = torch.arange(x.numel(), device=x.device).reshape(x.shape).diagonal(*diagonal, **named)
    return x.reshape(-1).scatter(0, places.reshape(-1), source.reshape(-1).to(x.dtype)).reshape(x.shape)
