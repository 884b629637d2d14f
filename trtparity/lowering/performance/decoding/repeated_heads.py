"""Attention reads a group's one head by itself. Repeating the heads first copies the cache several times.

Leaving the repeats out keeps the values if:

1. Each head is repeated in a row, as grouped attention reads them, and not tiled.
2. The ops after the repeat treat all heads alike.
3. The keys and the values have the same heads, and all three operands have a batch and a head axis.
4. The query has all the result's heads, and is not broadcast against the keys'.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtparity._host import host_api
from trtparity.graph.nodes import argument, dtype_of, has_shape, value_of
from trtparity.graph.views import RESHAPES
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten

ATTENTION = aten.scaled_dot_product_attention.default
_BROADCASTS = (aten.expand.default, aten.repeat.default)
_ON_EACH_ELEMENT = (aten._to_copy.default, aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)


def group_repeated_heads(graph: Lowering) -> None:
    for node in filter(graph.may_rewrite, graph.nodes(ATTENTION)):
        query, result = value_of(node.args[0]), value_of(node)
        if any(value_of(each).dim() != 4 for each in (node, *node.args[:3])):
            continue
        if not statically_known_true(query.shape[1] == result.shape[1]):
            continue
        key, value = (without_repeats(graph, each, 1, node) for each in node.args[1:3])
        if key and value and has_shape(key, value_of(value).shape):
            options = {**node.kwargs, "enable_gqa": True}
            grouped = graph.call(node, ATTENTION, node.args[0], key, value, *node.args[3:], **options)
            if host_api.accepts(grouped, graph.settings):
                graph.replace(node, grouped)


def without_repeats(graph: Lowering, node: Any, axis: int, before: Node) -> Node | None:
    """The same tensor with each head on `axis` once, if it has them several times in a row."""
    if node.op != "call_function" or not node.args or not dtype_of(source := node.args[0]):
        return None
    if node.target in (*RESHAPES, *_BROADCASTS) and has_shape(source, value_of(node).shape):
        return without_repeats(graph, source, axis, before)
    if repeated := _repeated_by(graph, node, axis, before):
        return repeated
    rank = value_of(node).dim()
    if node.target is aten.permute.default:
        axis = node.args[1][axis] % rank
    elif node.target is aten.slice.Tensor:
        if argument(node, "dim") % rank == axis:
            return None
    elif node.target not in _ON_EACH_ELEMENT or any(map(dtype_of, node.args[1:])):
        return None
    inner = without_repeats(graph, source, axis, before)
    return inner and graph.call(before, node.target, inner, *node.args[1:], **node.kwargs)


def _repeated_by(graph: Lowering, node: Any, axis: int, before: Node) -> Node | None:
    source, shape = node.args[0], list(value_of(node).shape)
    if len(shape) <= axis or not isinstance(heads := shape[axis], int):
        return None

    def with_heads(*sizes: int) -> list[Any]:
        return [*shape[:axis], *sizes, *shape[axis + 1 :]]

    if node.target in _BROADCASTS:
        return source if has_shape(source, with_heads(1)) else None
    if node.target in (aten.index_select.default, aten.index.Tensor):
        *earlier, index = node.args[1] if node.target is aten.index.Tensor else node.args[2:]
        dim = len(earlier) if node.target is aten.index.Tensor else node.args[1] % len(shape)
        if dim != axis or any(earlier) or not graph.constants.is_foldable(index):
            return None
        count = value_of(source).shape[axis]
        in_groups = isinstance(count, int) and [at for at in range(count) for _ in range(heads // count)]
        return source if graph.constants.value(index).tolist() == in_groups else None
    while source.target is aten.clone.default:
        source = source.args[0]
    if (
        node.target not in RESHAPES
        or source.target not in _BROADCASTS
        or value_of(source).dim() <= len(shape)
    ):
        return None
    count, single = value_of(source).shape[axis], source.args[0]
    if (
        isinstance(count, int)
        and has_shape(source, with_heads(count, heads // count))
        and has_shape(single, with_heads(count, 1))
    ):
        is_added = single.target is aten.unsqueeze.default and has_shape(single.args[0], with_heads(count))
        return single.args[0] if is_added else graph.call(before, aten.squeeze.dim, single, axis + 1)
    return None
