"""Takes the quantization out of a graph, to plan the float model that it is compared with."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import dtype_of
from trtparity.graph.views import behind_views, users_behind_views
from trtparity.lowering.quantization.weights.plain_linear import restore_linear
from trtparity.lowering.rewriter.editor import GraphEditor
from trtparity.quant import DEQUANTIZE, QUANTIZE, ROUND_TO_BLOCKS

aten = torch.ops.aten


def unquantize(graph: GraphEditor) -> None:
    """Its values need not be the model's: only its plan is read."""
    layers = [x for node in graph.nodes(DEQUANTIZE) for x in _matmuls_behind(node)]
    scales = _activation_scales(graph)
    for node in graph.nodes(DEQUANTIZE, ROUND_TO_BLOCKS):
        source, views = behind_views(node.args[0]) if node.target is DEQUANTIZE else (node, [])
        if graph.constants.is_known(node):
            with graph.gm.graph.inserting_before(node):
                weight = graph.add_constant(node, graph.constants.value(node).contiguous())
            graph.replace(node, weight)
        elif source.target in (QUANTIZE, ROUND_TO_BLOCKS):
            floats = graph.replay(node, source.all_input_nodes[0], views)
            if dtype_of(floats) != dtype_of(node):
                floats = graph.call(node, aten._to_copy.default, floats, dtype=dtype_of(node))
            graph.replace(node, floats)

    def only_rescales(node: Any) -> bool:
        if node.target is not aten.mul.Tensor or not isinstance(factor := node.args[1], Node):
            return node.target is aten._to_copy.default
        return graph.constants.is_known(factor) or _behind_casts(factor) in scales

    for layer in dict.fromkeys(layers):
        if graph.constants.is_known(layer.args[1]):
            restore_linear(graph, layer, only_rescales)


def _matmuls_behind(node: Node) -> list[Node]:
    users = users_behind_views(node)
    casts = (each for each in users if each.target is aten._to_copy.default)
    return [
        *(x for x in users if x.target is aten.mm.default),
        *(x for cast in casts for x in _matmuls_behind(cast)),
    ]


def _activation_scales(graph: GraphEditor) -> set[Node]:
    return {_behind_casts(node.args[1]) for node in graph.nodes(QUANTIZE)}


def _behind_casts(node: Any) -> Node:
    while (source := behind_views(node)[0]).target is aten._to_copy.default:
        node = source.args[0]
    return source
