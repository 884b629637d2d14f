"""`index_put`, which is also what `x[index] = values` and `index_add` become."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from trtparity._host import releases
from trtparity.graph.nodes import argument, dtype_of, value_of
from trtparity.graph.positions import from_the_start
from trtparity.graph.sizes import is_dynamic
from trtparity.lowering.repairs.shared import write_int8_in_int32, writes_an_int8_constant
from trtparity.registry import node_repair

aten = torch.ops.aten


def _puts_values_that_need_broadcasting(node: Node) -> bool:
    """Torch-TensorRT is right for one number, for one index per axis, and for one vector of indices."""
    indices: Any = node.args[1]
    given = [value_of(each) for each in indices if each]
    values, rank = value_of(node.args[2]), value_of(node).dim()
    if any(each.dtype == torch.bool for each in given):
        return False
    if any(each.dim() != 1 for each in given):
        return len(given) < rank or is_dynamic(*(size for each in given for size in each.shape))
    is_one_vector = (len(given), values.dim()) == (1, rank)
    if releases.is_before(2, 14):  # older releases match the vector with the values' first axis
        is_one_vector = is_one_vector and indices[0] is not None
    return values.dim() > 0 and len(given) < rank and not is_one_vector


def _as_rows(x: Tensor, indices: list[Tensor | None], values: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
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
def flatten_index_put(
    node: Node, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    """Torch-TensorRT's `index_put` guesses from sizes which axes of the values match the indices."""
    matrix, rows, values, restored = _as_rows(x, indices, values)
    return restored(aten.index_put.default(matrix, [rows], values, accumulate))


def _masks(node: Node) -> list[Node]:
    indices: Any = node.args[1]
    return [each for each in indices if dtype_of(each) == torch.bool]


def _accumulates(node: Node) -> bool:
    return bool(argument(node, "accumulate")) and not _masks(node)


# Older releases accept such a node, and add only one of the writes to a place.
@node_repair(aten.index_put.default, when=lambda node: _accumulates(node) and releases.is_before(2, 14))
@node_repair(aten.index_put.default, when=_accumulates, scope="unconverted")
def index_put_as_scatter_add(
    node: Node, x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool
) -> Any:
    """Torch-TensorRT's `index_put` accumulates only with a plugin, which TensorRT-RTX lacks."""
    matrix, rows, values, restored = _as_rows(x, indices, values)
    rows = rows.reshape([-1, *[1] * (matrix.dim() - 1)]).expand(values.shape)
    return restored(matrix.scatter_add(0, rows, values))


def _fills_one_mask(node: Node) -> bool:
    indices: Any = node.args[1]
    is_alone = len(_masks(node)) == len(list(filter(None, indices))) == 1
    return is_alone and not free_unbacked_symbols(value_of(node.args[2]))


@node_repair(aten.index_put.default, when=_fills_one_mask, scope="unconverted")
def index_put_as_where(
    node: Node, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    """Torch-TensorRT converts a mask to indices with `nonzero`, which TensorRT-RTX lacks."""
    first, mask = next((axis, each) for axis, each in enumerate(indices) if each is not None)
    rank = x.dim() - mask.dim() + 1
    values = values.reshape([*[1] * rank, *values.shape][-rank:]).to(x.dtype)
    before, count, after = values.shape[:first], values.shape[first], values.shape[first + 1 :]
    if statically_known_true(count == 0):
        return x
    if statically_known_true(count == 1):
        values = values.reshape([*before, *[1] * mask.dim(), *after])
    else:  # the nth place that is set gets the nth value
        values = values.index_select(first, (mask.flatten().cumsum(0) - 1).clamp(min=0))
        values = values.reshape([*before, *mask.shape, *after])
    return torch.where(mask[(..., *[None] * len(after))], x + values if accumulate else values, x)


node_repair(aten.index_put, when=writes_an_int8_constant)(write_int8_in_int32)
