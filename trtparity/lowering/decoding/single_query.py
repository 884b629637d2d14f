"""Gives one token's attention to the kernel that reads the cache where it lies.

The builder copies the cache for a slice of it, and for attention that is spelt as matmuls.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host import capabilities
from trtparity.graph.cache_ops import ATTEND, WRITE_CACHE
from trtparity.graph.constants import base_of
from trtparity.graph.nodes import argument, dtype_of, has_shape, value_of
from trtparity.graph.views import RESHAPES
from trtparity.lowering.context import Lowering
from trtparity.lowering.decoding.repeated_heads import ATTENTION, without_repeats
from trtparity.lowering.repairs.attention import sees_a_key
from trtparity.lowering.repairs.indexing import number_of

aten = torch.ops.aten

SOFTMAX = aten._softmax.default
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_HIDES = -1e4
"""A score at or below this has no weight beside an ordinary one."""


class _Scores(NamedTuple):
    query: Node
    key: Node
    scale: float
    added: Node | None = None
    hidden: Node | None = None
    """True for the keys whose scores are replaced by `fill`."""
    fill: float = -math.inf


def attend_to_caches(graph: Lowering) -> None:
    for node in filter(graph.may_rewrite, graph.nodes(ATTENTION, aten.matmul.default)):
        value = value_of(node)
        if value.dim() == 4 and statically_known_true(value.shape[2] == 1) and value.dtype in _FLOATS:
            attend = _attend_to_a_slice if node.target is ATTENTION else _attend_for_matmuls
            if result := attend(graph, node):
                graph.replace(node, result)


def _whole(key: Any, value: Any) -> tuple[Node, Node, Any]:
    """The caches of which these are the filled starts, and where that ends. Otherwise they, and None."""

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


def _fits(query: Node, key: Node, value: Node) -> bool:
    if value_of(query).dim() != 4 or value_of(key).dim() != 4 or not has_shape(value, value_of(key).shape):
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
    if end is not None:
        last = (torch.zeros(1, dtype=torch.int64) + end).clamp(max=count) - 1
        lengths = (last + 1).expand(query.shape[0])
        if mask is not None and not statically_known_true(mask.shape[3] == 1):  # as wide as the whole cache
            mask = mask.index_select(3, torch.arange(count).minimum(last))
    return ATTEND(query, key, value, mask, lengths, scale)


def _attend_to_a_slice(graph: Lowering, node: Any) -> Node | None:
    query, (key, value, end) = node.args[0], _whole(*node.args[1:3])
    if (
        end is None
        or argument(node, "is_causal")
        or argument(node, "dropout_p")
        or not _fits(query, key, value)
    ):
        return None
    scale = argument(node, "scale")
    scale = value_of(query).shape[3] ** -0.5 if scale is None else scale

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, end: Any) -> Tensor:
        result = _attend(query, key, value, mask, end, scale)
        return result if mask is None else torch.where(sees_a_key(mask), result, 0.0)

    return graph.emit(node, attend, query, key, value, argument(node, "attn_mask"), end)


def _behind_casts(node: Any) -> Any:
    """Only casts to a type that is as wide, or back from one, which the kernel's own fp32 stands for."""
    while node.target in (*RESHAPES, aten._to_copy.default) and len(node.users) == 1:
        if not has_shape(node.args[0], value_of(node).shape) or dtype_of(node.args[0]) not in _FLOATS:
            break
        node = node.args[0]
    return node


def _number(graph: Lowering, given: Any) -> float | None:
    if isinstance(given, Node):
        is_number = graph.constants.is_foldable(given) and value_of(given).numel() == 1
        return float(graph.constants.value(given)) if is_number else None
    return float(given)


def _scores(graph: Lowering, node: Any) -> _Scores | None:
    """A product of queries and keys, then its scale, and then its mask."""
    node = _behind_casts(node)
    if len(node.users) != 1 or node.op != "call_function" or node.kwargs:
        return None
    if node.target is aten.matmul.default:
        query, key = node.args
        if key.target is aten.permute.default and value_of(key).dim() == 4:
            order = [key.args[1][axis] % 4 for axis in (0, 1, 3, 2)]
            key = key.args[0] if order == sorted(order) else graph.call(node, key.target, key.args[0], order)
            return _Scores(query, key, 1.0)
    elif node.target in (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar):
        factor, scores = _number(graph, node.args[1]), _scores(graph, node.args[0])
        if factor and scores and not scores.added and not scores.hidden:
            return scores._replace(scale=scores.scale * (factor if "mul" in str(node.target) else 1 / factor))
    elif node.target is aten.add.Tensor and all(map(dtype_of, node.args)):
        for product, mask in (node.args, node.args[::-1]):
            if (scores := _scores(graph, product)) and not scores.added and not scores.hidden:
                return scores._replace(added=mask) if dtype_of(mask) in _FLOATS else None
    elif node.target is aten.where.self:
        condition, *sides = node.args
        for product, other in (sides, sides[::-1]):
            fill, scores = _number(graph, other), _scores(graph, product)
            if fill is not None and fill <= _HIDES and scores and not scores.hidden and not scores.added:
                hidden = (
                    condition if other is sides[0] else graph.call(node, aten.logical_not.default, condition)
                )
                return scores._replace(hidden=hidden, fill=fill)
    return None


def _attend_for_matmuls(graph: Lowering, node: Any) -> Node | None:
    softmax = _behind_casts(node.args[0])
    if softmax.target is not SOFTMAX or softmax.args[1] % 4 != 3 or len(softmax.users) != 1:
        return None
    if graph.settings.decompose_attention or not (scores := _scores(graph, softmax.args[0])):
        return None
    query, given = scores.query, (scores.key, node.args[1])
    grouped = [without_repeats(graph, each, 1, node) for each in given]
    key, value, end = _whole(*(grouped if all(grouped) else given))
    is_copied = all(grouped) or end is not None or base_of(key).target is WRITE_CACHE
    is_alike = has_shape(query, value_of(node).shape) and {*map(dtype_of, (query, key, value))} == {
        dtype_of(node)
    }
    if not is_copied or not is_alike or not _fits(query, key, value):
        return None

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, hidden: Any, end: Any) -> Tensor:
        if hidden is not None and scores.fill == -math.inf:
            mask = ~hidden
        elif hidden is not None:  # where all keys are hidden, all have the same score
            mask = torch.where(hidden, max(scores.fill, torch.finfo(query.dtype).min), 0.0)
            query = torch.where(sees_a_key(~hidden), query, 0.0)
        return _attend(query, key, value, mask, end, scores.scale)

    return graph.emit(node, attend, query, key, value, scores.added, scores.hidden, end)
