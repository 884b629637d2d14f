"""`sort`, `topk`, `median`, `searchsorted`, `bucketize`, `isin`, `histc` and `repeat_interleave`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity.graph.nodes import argument, packet, value_of
from trtparity.graph.positions import positions
from trtparity.graph.sizes import is_dynamic, largest, size_range
from trtparity.graph.top_k_op import top_k
from trtparity.lowering.repairs.shared import (
    MOST_PAIRS,
    cast_bools_to_float,
    formula,
    has_a_0d_operand,
    takes_bools,
    unsqueeze_0d_operands,
)
from trtparity.registry import Refusal, node_repair

aten = torch.ops.aten

_LONGEST_TOP_K = 3840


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
def top_k_with_dynamic_k(node: Node, x: Tensor, /, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    """Torch-TensorRT passes only a constant `k` to TensorRT's top-k layer."""
    dim = argument(node, "dim") % x.dim()
    count = node.meta["val"][0].shape[dim]
    _require_a_short_sort(count)
    is_descending = argument(node, "descending" if packet(node) is aten.sort else "largest")
    rows = x.float() if x.dtype in (torch.bool, torch.int8) else x
    values, indices = top_k(rows[None], count, dim + 1, is_descending)  # the layer needs two axes
    return values[0].to(x.dtype), indices[0]


node_repair(aten.sort.default, aten.topk, when=takes_bools)(cast_bools_to_float)
node_repair(aten.topk, when=has_a_0d_operand)(unsqueeze_0d_operands)


@node_repair(aten.sort.default, aten.topk.default, when=lambda node: value_of(node.args[0]).dim() == 1)
def unsqueeze_top_k(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Any:
    """TensorRT's top-k layer needs two axes."""
    if packet(node) is aten.sort:
        values, indices = aten.sort.default(x[None], 1, argument(node, "descending"))
    else:
        values, indices = x[None].topk(argument(node, "k"), 1, argument(node, "largest"))
    return values[0], indices[0]


@node_repair(aten.sort.stable, scope="unconverted")
def stable_sort(
    node: Node, x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> Any:
    """TensorRT's top-k layer does not keep equal elements in order."""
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


@formula(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two middle elements, or the first NaN."""
    rows = torch.atleast_1d(x)
    middle = rows.sort(dim=dim, stable=True)[1].narrow(dim, (rows.shape[dim] - 1) // 2, 1)
    is_nan = rows != rows
    first_nan = positions(rows, dim).where(is_nan, rows.shape[dim]).amin(dim, keepdim=True)
    place = first_nan.where(is_nan.any(dim, keepdim=True), middle)
    results = rows.gather(dim, place), place
    return results if keepdim and x.dim() else (results[0].squeeze(dim), place.squeeze(dim))


def _compare_all(compare: Any, edges: Tensor, values: Tensor) -> Tensor:
    """Each value with each edge, along a new last axis. Edges with more axes have a row for each row."""
    if largest(values.numel()) * largest(edges.shape[-1]) > 4 * MOST_PAIRS:
        raise Refusal("TensorRT has no search layer, and there are too many pairs to compare them all")
    return compare(edges if edges.dim() == 1 else edges.unsqueeze(-2), values.unsqueeze(-1))


def _count_before(edges: Tensor, values: Tensor, right: bool) -> Tensor:
    """A NaN comes after every edge."""
    return _compare_all(torch.gt if right else torch.ge, edges, values).logical_not().sum(-1)


@node_repair(
    aten.searchsorted.Tensor,
    aten.searchsorted.Scalar,
    aten.bucketize.Tensor,
    aten.bucketize.Scalar,
    scope="unconverted",
)
def searchsorted_as_comparisons(node: Node, first: Any, second: Any, /, **options: Any) -> Tensor:
    """TensorRT has no search layer."""
    # A count of the smaller edges needs no `sorter`.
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
def decompose_repeat_interleave(node: Node, repeats: Tensor, *, output_size: Any) -> Tensor:
    """Torch-TensorRT has no converter for `repeat_interleave` with a tensor of counts."""
    # Each place gets the number of the first run that ends after it.
    return _count_before(repeats.cumsum(0), positions(repeats, 0, output_size), right=True).to(repeats.dtype)


@node_repair(
    aten.histc.default, when=lambda node: argument(node, "min") < argument(node, "max"), scope="unconverted"
)
def histc_as_comparisons(node: Node, x: Tensor, /, *_: Any, **__: Any) -> Tensor:
    """TensorRT has no histogram layer."""
    bins, low, high = (argument(node, name) for name in ("bins", "min", "max"))
    values = x.reshape(-1).float()
    places = ((values - low) * bins / (high - low)).floor().clamp(max=bins - 1)
    places = torch.where((values >= low) & (values <= high), places, -1.0)
    return _compare_all(torch.eq, torch.arange(bins, device=x.device).float(), places).sum(0).to(x.dtype)


@formula(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, candidates: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """PyTorch's decomposition sorts all but the shortest lists, and TensorRT sorts at most 3840 elements."""
    found = _compare_all(torch.eq, candidates.reshape(-1), x).any(-1)
    return found.logical_not() if invert else found
