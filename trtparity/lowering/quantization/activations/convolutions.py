"""The memory traffic of INT8 convolutions, compared with float ones.

The builder fuses the ops that follow into a float convolution. An INT8 one writes floats, which a second
kernel reads again, and a depthwise one first pads its input to four channels a group.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.layers import factors, is_convolution, is_transposed_convolution
from trtparity.graph.marks import warn
from trtparity.graph.nodes import value_of
from trtparity.graph.sizes import usual_count
from trtparity.lowering.quantization import fusion
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE

MOVES_LESS_AS_FLOATS = (
    "its convolutions move less memory on floats, where the builder fuses what follows them"
)


def excess_bytes(graph: Lowering, native: Collection[Node]) -> Counter[Any]:
    """By the codes of each activation: how much more its INT8 convolutions move than float ones would."""
    excess: Counter[Any] = Counter()
    for node in graph.gm.graph.nodes:
        if not is_convolution(node) or is_transposed_convolution(node):
            continue
        x, weight = factors(node)
        source, origin = _dequantize_behind(x), _dequantize_behind(weight)
        if source in native and origin in native and source.args[3] == "int8":
            saved, inputs = value_of(node).itemsize - 1, usual_count(x)
            is_depthwise = value_of(weight).shape[1] == 1 < value_of(x).shape[1]
            padding = 9 * inputs if is_depthwise else 0  # three channels are read, written and read again
            first_reader = source.args[0] not in excess  # the codes are written once
            excess[source.args[0]] += 2 * usual_count(node) * value_of(node).itemsize + padding
            excess[source.args[0]] -= saved * (usual_count(weight) + inputs * (1 + first_reader))
    return excess


def cheaper_as_floats(graph: Lowering, native: Collection[Node]) -> set[Node]:
    """The codes whose convolutions should read floats."""
    excess = excess_bytes(graph, native)
    for codes in excess:
        # A residual add in a float convolution's kernel reads only floats, so another kernel must make them.
        adds = [x for dq in codes.users for x in dq.users if x.target is torch.ops.aten.add.Tensor]
        if adds:
            excess[codes] += usual_count(codes) * (1 + value_of(adds[0]).itemsize)
    return set(+excess)


def _dequantize_behind(node: Any) -> Any:
    while node.target is not DEQUANTIZE and fusion.is_seen_through(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def warn_of_int8_convolutions(graph: Lowering) -> None:
    native = fusion.native_operands(graph.constants, graph.gm.graph.nodes)
    if (excess := excess_bytes(graph, native).total()) > 0:
        way_out = "leave out exact_rounding" if graph.options.prefer == "speed" else 'pass prefer="speed"'
        warn(
            graph.gm.graph,
            f"the INT8 convolutions move about {excess / 1e6:.3g} MB a call more than float ones, since the "
            f"builder fuses nothing into them; {way_out}, to keep them only where they move less",
        )
