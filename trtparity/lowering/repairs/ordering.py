"""The ops that sort, search and pick along an axis."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import argument, packet, value_of
from trtparity.lowering.repairs.accumulation import MOST_PAIRS
from trtparity.lowering.repairs.sizes import is_dynamic, largest, positions
from trtparity.registry import Refusal, general_repair, stand_in

aten = torch.ops.aten

_LONGEST_TOP_K = 3840


@stand_in(aten.max.dim, aten.min.dim)
def pick_with_its_index(node: Node, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Torch-TensorRT converts it only where the indices go unused."""
    numbers = x.int() if x.dtype == torch.bool else x
    if packet(node) is aten.max:
        return numbers.amax(dim, keepdim).to(x.dtype), numbers.argmax(dim, keepdim)
    return numbers.amin(dim, keepdim).to(x.dtype), numbers.argmin(dim, keepdim)


@general_repair(aten.argmin.default, when=lambda node: value_of(node.args[0]).is_floating_point())
def find_the_largest_negative(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A NaN is both the largest and the smallest element in eager, and a top-k layer has one order."""
    return (-x).argmax(*args, **kwargs)


def _searches_a_vector_from_the_end(node: Node) -> bool:
    return value_of(node.args[0]).dim() == 1 and argument(node, "dim") == -1


@general_repair(aten.argmax.default, aten.argmin.default, when=_searches_a_vector_from_the_end)
def search_along_axis_0(node: Node, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """Torch-TensorRT gives a vector a second axis, and then searches along that one."""
    return packet(node)(x, 0, keepdim)


@stand_in(aten.sort.stable)
def sort_ties_by_index(
    node: Node, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> Any:
    """TensorRT's top-k layer promises no order among equal elements."""
    if not x.dim():
        return x.clone(), torch.tensor(0, device=x.device)
    length = x.shape[dim]
    if is_dynamic(length) or length > _LONGEST_TOP_K:
        raise Refusal(f"TensorRT sorts only a static axis of at most {_LONGEST_TOP_K} elements")
    values, indices = aten.sort.default(x, dim, descending)
    if not stable or length < 2:
        return values, indices
    before = values.index_select(dim, (torch.arange(length, device=x.device) - 1).clamp(min=0))
    rises = (values != before) & ((values == values) | (before == before))  # NaNs count as equal
    # Sorts again, by the run of equal values and then by index. These keys are exact in float32.
    runs = rises.float().cumsum(dim) * length
    return values, (aten.sort.default(runs + indices.float(), dim)[0] - runs).long()


def compare_all(compare: Any, edges: Tensor, values: Tensor) -> Tensor:
    """Each value with each edge, along a new last axis. Edges with more axes have a row for each row."""
    if largest(values.numel()) * largest(edges.shape[-1]) > 4 * MOST_PAIRS:
        raise Refusal("TensorRT has no search layer, and there are too many pairs to compare them all")
    return compare(edges if edges.dim() == 1 else edges.unsqueeze(-2), values.unsqueeze(-1))


def _count_before(edges: Tensor, values: Tensor, right: bool) -> Tensor:
    """A NaN comes after every edge."""
    return compare_all(torch.gt if right else torch.ge, edges, values).logical_not().sum(-1)


@stand_in(aten.searchsorted.Tensor, aten.searchsorted.Scalar, aten.bucketize.Tensor, aten.bucketize.Scalar)
def search_by_counting(node: Node, first: Any, second: Any, /, **options: Any) -> Tensor:
    """TensorRT has no search layer. A count needs no `sorter`."""
    edges, values = (second, first) if packet(node) is aten.bucketize else (first, second)
    values = values if isinstance(values, Tensor) else torch.tensor(values, device=edges.device)
    right = argument(node, "right") or options.get("side") == "right"
    return _count_before(edges, values, right).to(value_of(node).dtype)


@stand_in(aten.repeat_interleave.Tensor, when=lambda node: argument(node, "output_size") is not None)
def repeat_by_searching(node: Node, repeats: Tensor, *, output_size: Any) -> Tensor:
    """Each place gets the number of the first run that ends after it."""
    return _count_before(repeats.cumsum(0), positions(repeats, 0, output_size), right=True).to(repeats.dtype)
