"""The ops that sort, search and pick along an axis."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, packet, value_of
from trtparity.graph.sizes import is_dynamic, largest, size_range
from trtparity.lowering.repairs.accumulation import MOST_PAIRS
from trtparity.lowering.repairs.positions import positions
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_LONGEST_TOP_K = 3840


@node_repair(aten.max.dim, aten.min.dim, scope="unconverted")
def pick_with_its_index(node: Node, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """Torch-TensorRT converts `max` and `min` along an axis only where the indices go unused."""
    numbers = x.int() if x.dtype == torch.bool else x
    if packet(node) is aten.max:
        return numbers.amax(dim, keepdim).to(x.dtype), numbers.argmax(dim, keepdim)
    return numbers.amin(dim, keepdim).to(x.dtype), numbers.argmin(dim, keepdim)


@node_repair(aten.argmin.default, when=lambda node: value_of(node.args[0]).is_floating_point())
def find_the_largest_negative(node: Node, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """A NaN is both the largest and the smallest element in eager, and a top-k layer has one order."""
    return (-x).argmax(*args, **kwargs)


def _searches_a_vector_from_the_end(node: Node) -> bool:
    return value_of(node.args[0]).dim() == 1 and argument(node, "dim") == -1


@node_repair(aten.argmax.default, aten.argmin.default, when=_searches_a_vector_from_the_end)
def search_along_axis_0(node: Node, x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """Torch-TensorRT gives a vector a second axis, and then searches along that one."""
    return packet(node)(x, 0, keepdim)


@torch.library.custom_op("trtparity::top_k", mutates_args=())
def top_k(x: Tensor, count: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """`topk`, under a name for which we have the converter."""
    values, indices = x.topk(count, dim, largest)
    return values.contiguous(), indices.contiguous()


@top_k.register_fake
def _(x: Tensor, count: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    shape = [count if axis == dim else size for axis, size in enumerate(x.shape)]
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


def _require_a_short_sort(count: Any) -> None:
    most = size_range(count)[1]
    if most is not None and most <= _LONGEST_TOP_K:
        return
    limit = f"TensorRT sorts at most {_LONGEST_TOP_K} elements"
    instead = f"take topk(k) with k <= {_LONGEST_TOP_K}, whose results are sorted"
    if is_dynamic(count):
        raise Refusal(f"{limit}; to stay in the engine, give this axis a smaller Dim max, or {instead}")
    raise Refusal(f"{limit}, not {most}; to stay in the engine, {instead}, and do top-p sampling on those")


@node_repair(
    aten.sort.default,
    aten.topk.default,
    when=lambda node: value_of(node.args[0]).dim() > 0,
    scope="unconverted",
)
def sort_a_dynamic_count(node: Node, x: Tensor, /, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """Torch-TensorRT gives TensorRT's top-k layer only a constant count."""
    dim = argument(node, "dim") % x.dim()
    count = node.meta["val"][0].shape[dim]
    _require_a_short_sort(count)
    is_descending = argument(node, "descending" if packet(node) is aten.sort else "largest")
    rows = x.float() if x.dtype in (torch.bool, torch.int8) else x
    values, indices = top_k(rows[None], count, dim + 1, is_descending)  # the layer needs two axes
    return values[0].to(x.dtype), indices[0]


@node_repair(aten.sort.stable, scope="unconverted")
def sort_ties_by_index(
    node: Node, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> Any:
    """TensorRT's top-k layer promises no order among equal elements."""
    if not x.dim():
        return x.clone(), torch.tensor(0, device=x.device)
    length = x.shape[dim]
    _require_a_short_sort(length)
    values, indices = aten.sort.default(x, dim, descending)
    if not stable or statically_known_true(length < 2):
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


@node_repair(
    aten.searchsorted.Tensor,
    aten.searchsorted.Scalar,
    aten.bucketize.Tensor,
    aten.bucketize.Scalar,
    scope="unconverted",
)
def search_by_counting(node: Node, first: Any, second: Any, /, **options: Any) -> Tensor:
    """TensorRT has no search layer. A count needs no `sorter`."""
    edges, values = (second, first) if packet(node) is aten.bucketize else (first, second)
    if not isinstance(values, Tensor):  # it may be a dynamic size
        values = torch.zeros((), dtype=torch.int64, device=edges.device) + values
    right = argument(node, "right") or options.get("side") == "right"
    return _count_before(edges, values, right).to(value_of(node).dtype)


@node_repair(
    aten.repeat_interleave.Tensor,
    when=lambda node: argument(node, "output_size") is not None,
    scope="unconverted",
)
def repeat_by_searching(node: Node, repeats: Tensor, *, output_size: Any) -> Tensor:
    """Torch-TensorRT has no converter for `repeat_interleave` with a tensor of counts."""
    # Each place gets the number of the first run that ends after it.
    return _count_before(repeats.cumsum(0), positions(repeats, 0, output_size), right=True).to(repeats.dtype)


@node_repair(
    aten.histc.default, when=lambda node: argument(node, "min") < argument(node, "max"), scope="unconverted"
)
def count_by_comparing(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
    """TensorRT has no histogram layer. A mixture of experts counts its tokens with one."""
    bins, low, high = (argument(node, name) for name in ("bins", "min", "max"))
    values = x.reshape(-1).float()
    places = ((values - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    places = torch.where((values >= low) & (values <= high), places, -1.0)
    return compare_all(torch.eq, torch.arange(bins, device=x.device).float(), places).sum(0).to(x.dtype)
