"""Takes the quantization out of a graph, to plan the float model that it is compared with."""

from __future__ import annotations

import torch

from trtparity.graph.nodes import dtype_of
from trtparity.graph.views import behind_views
from trtparity.lowering.rewriter.editor import GraphEditor
from trtparity.quant import DEQUANTIZE, QUANTIZE, ROUND_TO_BLOCKS


def unquantize(graph: GraphEditor) -> None:
    """Its values need not be the model's: only its plan is read."""
    for node in graph.nodes(DEQUANTIZE, ROUND_TO_BLOCKS):
        source, views = behind_views(node.args[0]) if node.target is DEQUANTIZE else (node, [])
        if graph.constants.is_known(node):
            with graph.gm.graph.inserting_before(node):
                weight = graph.add_constant(node, graph.constants.value(node).contiguous())
            graph.replace(node, weight)
        elif source.target in (QUANTIZE, ROUND_TO_BLOCKS):
            floats = graph.replay(node, source.all_input_nodes[0], views)
            if dtype_of(floats) != dtype_of(node):
                floats = graph.call(node, torch.ops.aten._to_copy.default, floats, dtype=dtype_of(node))
            graph.replace(node, floats)
