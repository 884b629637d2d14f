"""Gives one token's attention to the kernel that reads the cache without copying it.

The builder copies the cache for a slice of it, and for attention that is spelt as matmuls. The kernel takes
a scaled query and a mask, both in the cache's type, and computes in fp32. That keeps eager's values if:

1. The query, the keys and the values have the result's type, and the masks broadcast nothing else.
2. Nothing else reads the scores or the softmax, and no cast rounds them to a third type.
3. The scaled query stays within its type's range.
4. An added mask loses no more in the query's type than eager's scores do. See `_as_added_mask`.
5. A score that is replaced counts for nothing, whatever its key holds. See `_as_visible_keys`.

Any other attention stays as the model wrote it.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host.builder import capabilities
from trtparity.graph.attention import has_wider_mask, sees_a_key
from trtparity.graph.cache_ops import ATTEND, WRITE_CACHE
from trtparity.graph.constants import base_of
from trtparity.graph.nodes import argument, dtype_of, has_shape, number_of, value_of
from trtparity.graph.views import RESHAPES
from trtparity.lowering.performance.decoding.repeated_heads import ATTENTION, without_repeats
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten

SOFTMAX = aten._softmax.default
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_HIDES = -(2.0**29)
"""No usable score is this low: fp32 has steps of 64 there. Beside a fill of -1e4, one may be."""
_ABSORBS = 4
"""Where a sum has steps of this size, eager's scores no longer show in it."""


class _Scores(NamedTuple):
    query: Node
    key: Node
    scale: float
    masked: Node | None = None
    """The node that applies the mask."""
    mask: Node | None = None
    fill: float | None = None
    """What replaces the scores where `mask` is False. None if `mask` is added."""


def attend_to_caches(graph: Lowering) -> None:
    for node in filter(graph.may_rewrite, graph.nodes(ATTENTION, aten.matmul.default)):
        value = value_of(node)
        if value.dim() == 4 and statically_known_true(value.shape[2] == 1) and value.dtype in _FLOATS:
            attend = _attend_to_a_slice if node.target is ATTENTION else _attend_for_matmuls
            if result := attend(graph, node):
                graph.replace(node, result)


def _unsliced(key: Any, value: Any) -> tuple[Node, Node, Any]:
    """For slices `cache[:, :, :end]`, the two caches and `end`. Otherwise the key, the value and None."""

    def is_start(x: Any) -> bool:
        is_slice = x.target is aten.slice.Tensor and argument(x, "dim") % 4 == 2 and argument(x, "step") == 1
        if not is_slice or argument(x, "start") not in (None, 0) or argument(x, "end") is None:
            return False
        is_cache = x.args[0].target is WRITE_CACHE or x.args[0].op == "placeholder"
        return (
            is_cache
            and isinstance(value_of(x.args[0]).shape[2], int)
            and statically_known_true(number_of(x, "end") >= 1)
        )

    if is_start(key) and is_start(value) and has_shape(key.args[0], value_of(value.args[0]).shape):
        return key.args[0], value.args[0], argument(key, "end")
    return key, value, None


def _fits(query: Node, key: Node, value: Node, scale: float) -> bool:
    if value_of(query).dim() != 4 or value_of(key).dim() != 4 or not has_shape(value, value_of(key).shape):
        return False
    least, most = (2**-10, 1) if dtype_of(query) == torch.float16 else (2**-32, 2**32)
    if not least <= abs(scale) <= most:
        return False
    (batch, heads, _, size), (_, groups, length, _) = value_of(query).shape, value_of(key).shape
    is_static = all(isinstance(each, int) for each in (heads, groups, size))
    return (
        is_static
        and heads % groups == 0
        and has_shape(key, (batch, groups, length, size))
        and capabilities.has("key_lengths")
    )


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, end: Any, scale: float) -> Tensor:
    lengths, count = None, key.shape[2]
    if mask is not None:
        mask = mask.reshape([1] * (4 - mask.dim()) + list(mask.shape))
        mask = mask if mask.dtype == torch.bool else mask.to(query.dtype)
        mask = mask.expand(-1, -1, -1, count) if statically_known_true(mask.shape[3] == 1) else mask
    if end is not None:
        last = (torch.zeros(1, dtype=torch.int64) + end).clamp(max=count) - 1
        lengths = (last + 1).expand(query.shape[0])
        if mask is not None:  # as wide as the whole cache
            mask = mask.index_select(3, torch.arange(count).minimum(last))
    return ATTEND(query, key, value, mask, lengths, scale)


def _attend_to_a_slice(graph: Lowering, node: Any) -> Node | None:
    query, (key, value, end) = node.args[0], _unsliced(*node.args[1:3])
    if end is None or argument(node, "is_causal") or argument(node, "dropout_p") or has_wider_mask(node):
        return None
    scale = argument(node, "scale")
    scale = value_of(query).shape[-1] ** -0.5 if scale is None else scale
    if not isinstance(scale, int | float) or not _fits(query, key, value, scale):
        return None

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, end: Any) -> Tensor:
        result = _attend(query, key, value, mask, end, scale)
        return result if mask is None else torch.where(sees_a_key(mask), result, 0.0)

    return graph.emit(node, attend, query, key, value, argument(node, "attn_mask"), end)


def _behind_casts(node: Any, dtype: torch.dtype) -> Any:
    """Only casts between the attention's own type and fp32, which the kernel's own fp32 stands for."""
    while node.target in (*RESHAPES, aten._to_copy.default) and len(node.users) == 1:
        source = node.args[0]
        if not has_shape(source, value_of(node).shape) or dtype_of(source) not in (dtype, torch.float32):
            break
        node = source
    return node


def _number(graph: Lowering, given: Any, dtype: torch.dtype | None = None) -> float | None:
    if not isinstance(given, Node):
        return float(given)
    if graph.constants.is_foldable(given) and dtype_of(given) and value_of(given).numel() == 1:
        return float(graph.constants.value(given).to(dtype))
    return None


def _scores(graph: Lowering, node: Any, dtype: torch.dtype) -> _Scores | None:
    """A product of queries and keys, then its scale, and then one mask."""

    def unmasked(operand: Any) -> _Scores | None:
        scores = _scores(graph, operand, dtype) if dtype_of(operand) else None
        return scores if scores and not scores.masked else None

    node = _behind_casts(node, dtype)
    if len(node.users) != 1 or node.kwargs or dtype_of(node) not in (dtype, torch.float32):
        return None
    if node.target is aten.matmul.default:
        query, key = node.args
        if key.target is aten.permute.default and value_of(key).dim() == 4:
            order = [key.args[1][axis] % 4 for axis in (0, 1, 3, 2)]
            key = key.args[0] if order == sorted(order) else graph.call(node, key.target, key.args[0], order)
            return _Scores(query, key, 1.0)
    elif node.target in (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar):
        if (factor := _number(graph, node.args[1])) and (scores := unmasked(node.args[0])):
            return scores._replace(scale=scores.scale * (factor if "mul" in str(node.target) else 1 / factor))
    elif node.target is aten.add.Tensor:
        for product, mask in (node.args, node.args[::-1]):
            if dtype_of(mask) in _FLOATS and (scores := unmasked(product)):
                return scores._replace(masked=node, mask=mask)
    elif node.target is aten.where.self:
        condition, *sides = node.args
        highest = max(_HIDES, torch.finfo(dtype).min)
        for product, other in (sides, sides[::-1]):
            fill = _number(graph, other, dtype_of(node))
            if fill is not None and fill <= highest and (scores := unmasked(product)):
                if other is sides[0]:
                    condition = graph.call(node, aten.logical_not.default, condition)
                return scores._replace(masked=node, mask=condition, fill=fill)
    return None


def _is_narrowed(node: Any, masked: Node) -> bool:
    """Whether a cast between the mask and this node may round the masked scores, or make them infinite."""
    while node is not masked:
        if value_of(node).itemsize < value_of(masked).itemsize:
            return True
        node = node.args[0]
    return False


def _as_added_mask(query: Tensor, mask: Tensor, sum_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The query and the mask for the kernel, where eager adds the mask in `sum_dtype`.

    A softmax does not change with a shift. After it, the keys that count have a mask of their scores' size.
    A row that is all hidden by a large number loses its scores in eager's sum, and is a plain mean.
    """
    top = mask.amax(-1, keepdim=True) if mask.dim() else mask
    query = torch.where(top.abs() >= _ABSORBS / torch.finfo(sum_dtype).eps, 0.0, query)
    return query, mask if mask.dtype == query.dtype else mask.float() - top.float()


def _as_visible_keys(query: Tensor, is_visible: Tensor, fill: float) -> tuple[Tensor, Tensor]:
    """A boolean mask replaces scores, as eager does. A row that is all one finite fill is a plain mean."""
    if fill == -math.inf:
        return query, is_visible
    sees = sees_a_key(is_visible)
    return torch.where(sees, query, 0.0), is_visible | ~sees


def _attend_for_matmuls(graph: Lowering, node: Any) -> Node | None:
    dtype = value_of(node).dtype
    softmax = _behind_casts(node.args[0], dtype)
    if softmax.target is not SOFTMAX or softmax.args[1] % 4 != 3 or len(softmax.users) != 1:
        return None
    if graph.settings.decompose_attention or not (scores := _scores(graph, softmax.args[0], dtype)):
        return None
    if scores.masked and _is_narrowed(softmax.args[0], scores.masked):
        return None
    query, given = scores.query, (scores.key, node.args[1])
    grouped = [without_repeats(graph, each, 1, node) for each in given]
    key, value, end = _unsliced(*(grouped if all(grouped) else given))
    is_copied = all(grouped) or end is not None or base_of(key).target is WRITE_CACHE
    is_alike = has_shape(query, value_of(node).shape) and {*map(dtype_of, (query, key, value))} == {dtype}
    if graph.constants.is_known(key):  # the kernel is reported to be wrong for a constant key
        return None
    if not is_copied or not is_alike or not _fits(query, key, value, scores.scale):
        return None

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, end: Any) -> Tensor:
        if scores.fill is not None:
            query, mask = _as_visible_keys(query, mask, scores.fill)
        elif scores.masked:
            query, mask = _as_added_mask(query, mask, value_of(scores.masked).dtype)
        return _attend(query, key, value, mask, end, scores.scale)

    return graph.emit(node, attend, query, key, value, scores.mask, end)
