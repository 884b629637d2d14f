"""Writes to slices and to indexed places."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host import releases
from trtparity.graph.nodes import argument, dtype_of, value_of
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.repairs.indexing import first_position, from_the_start, number_of
from trtparity.lowering.repairs.positions import positions
from trtparity.registry import node_repair

aten = torch.ops.aten


def has_dynamic_bounds(node: Node) -> bool:
    """Whether a pass of Torch-TensorRT's would turn it into a scatter before the repairs run."""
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
    """Torch-TensorRT would update the input in place, as a KV cache. It does not on a negative axis."""
    if node.target is aten.index_copy.default:
        return x.index_copy(-2, *args[1:])
    return x.slice_scatter(args[0], -2, *args[2:], **kwargs)


def _miswrites_a_slice(node: Node) -> bool:
    size = value_of(node).shape[argument(node, "dim")]
    start, end = number_of(node, "start"), number_of(node, "end")
    if has_dynamic_bounds(node):
        return True  # its pass misreads negative axes and starts, and skips a write behind another
    if is_dynamic(size):
        return end is None or min(start or 0, end) < 0 or not statically_known_true(end <= size)
    is_past_an_end = any(each is not None and abs(each) > size for each in (start, end))
    return is_past_an_end or (_may_update_in_place(node) and argument(node, "step") != 1)


@node_repair(aten.slice_scatter.default, when=_miswrites_a_slice)
@node_repair(aten.slice_scatter.default, scope="unconverted")
def write_slice_by_position(
    node: Node, x: Tensor, source: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    """Torch-TensorRT takes a slice's bounds as they are, and forgets the step in a KV cache."""
    if statically_known_true(source.shape[dim] == x.shape[dim]):
        return source.to(x.dtype)
    index = positions(source, dim) * step + first_position(x, dim, start)
    return x.scatter(dim, index.expand(source.shape), source.to(x.dtype))


def _miscopies_to_indices(node: Node) -> bool:
    return argument(node, "dim") < 0 or is_dynamic(*value_of(node.args[3]).shape)


@node_repair(aten.index_copy.default, when=_miscopies_to_indices)
@node_repair(aten.index_copy.default, scope="unconverted")
def copy_by_scattering(node: Node, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Torch-TensorRT takes only the first index on a negative axis, and no dynamic source."""
    whole, source = torch.atleast_1d(x, source)
    places = index.reshape([-1 if axis == dim % whole.dim() else 1 for axis in range(whole.dim())])
    return whole.scatter(dim, places.expand(source.shape), source).reshape(x.shape)


def _scatters_another_shape(node: Node) -> bool:
    index, source = node.args[2:4]
    if not dtype_of(source):
        return (
            isinstance(source, Node)
            or not is_dynamic(*value_of(index).shape)
            or dtype_of(node) == torch.int64
        )
    pairs = zip(value_of(index).shape, value_of(source).shape, strict=False)
    return any(statically_known_true(ours < theirs) for ours, theirs in pairs)


def cropped(source: Tensor, shape: Any) -> Tensor:
    for dim, size in enumerate(shape):
        if not statically_known_true(size == source.shape[dim]):
            source = aten.slice.Tensor(source, dim, 0, size)
    return source


@node_repair(aten.scatter.src, aten.scatter.value, when=_scatters_another_shape)
def scatter_in_the_shape_of_the_index(node: Node, x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    """TensorRT scatters only a tensor of the index's shape and the destination's type."""
    if not isinstance(source, Tensor):
        number = torch.zeros([1] * index.dim(), dtype=x.dtype, device=x.device)
        source = (number + source if is_dynamic(source) else number.fill_(source)).expand(index.shape)
    return x.scatter(dim, index, cropped(source, index.shape))


def _puts_values_that_need_broadcasting(node: Node) -> bool:
    """Torch-TensorRT is right for one number, for one index per axis, and for one vector of indices."""
    indices: Any = node.args[1]
    given, values, rank = (
        [value_of(each) for each in indices if each],
        value_of(node.args[2]),
        value_of(node).dim(),
    )
    if any(each.dtype == torch.bool for each in given):
        return False
    if any(each.dim() != 1 for each in given):
        return len(given) < rank or is_dynamic(*(size for each in given for size in each.shape))
    is_one_vector = (len(given), values.dim()) == (1, rank)
    if releases.is_before(2, 14):  # these take the values' first axis for that of the vector
        is_one_vector = is_one_vector and indices[0] is not None
    return values.dim() > 0 and len(given) < rank and not is_one_vector


def as_rows(x: Tensor, indices: list[Tensor | None], values: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
    """An `index_put` as one on the rows of a matrix: the matrix, row numbers, new rows, and the way back."""
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    order = [*axes, *(axis for axis in range(x.dim()) if axis not in axes)]
    moved = x.permute(order)
    numbers: Any = 0
    for axis in axes:
        numbers = numbers * x.shape[axis] + from_the_start(indices[axis], x.shape[axis])
    rest = list(moved.shape[len(axes) :])
    # Indexed axes that are adjacent stay in their place among the values' axes. Others come first.
    at = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    values = values.to(x.dtype).expand([*rest[:at], *numbers.shape, *rest[at:]])
    values = values.movedim(list(range(at, at + numbers.dim())), list(range(numbers.dim())))

    def restored(matrix: Tensor) -> Tensor:
        return matrix.reshape(moved.shape).permute([order.index(axis) for axis in range(x.dim())])

    return moved.reshape([-1, *rest]), numbers.reshape(-1), values.reshape([-1, *rest]), restored


@node_repair(aten.index_put.default, when=_puts_values_that_need_broadcasting)
def put_rows(
    node: Node, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    """Torch-TensorRT guesses from their sizes which axes of the values belong to the indices."""
    matrix, rows, values, restored = as_rows(x, indices, values)
    return restored(aten.index_put.default(matrix, [rows], values, accumulate))
