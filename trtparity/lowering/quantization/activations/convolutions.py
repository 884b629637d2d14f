"""The estimated time of INT8 convolutions, compared with float ones.

The builder fuses the ops that follow into a float convolution. An INT8 one writes floats, which a second
kernel reads again, and a depthwise one first pads its input to four channels a group.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.cost import estimated_time
from trtparity.graph.layers import factors, is_convolution, is_transposed_convolution
from trtparity.graph.marks import warn
from trtparity.graph.nodes import value_of
from trtparity.graph.sizes import usual_count
from trtparity.lowering.quantization import fusion
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE

FASTER_AS_FLOATS = "by an estimate, its convolutions are faster on floats, which fuse with what follows them"
SLOWER_IN_INT8 = (
    "by an estimate from their shapes, the INT8 convolutions are slower than float ones, since the builder "
    "fuses nothing into them"
)


def excess_time(graph: Lowering, native: Collection[Node]) -> Counter[Any]:
    """By the codes of each activation: how much longer its INT8 convolutions take than float ones would."""
    excess: Counter[Any] = Counter()
    for node in graph.gm.graph.nodes:
        if not is_convolution(node) or is_transposed_convolution(node):
            continue
        source, origin = map(dequantize_behind, factors(node))
        if source in native and origin in native and source.args[3] == "int8":
            if source.args[0] not in excess:  # the codes are written once, in place of floats
                excess[source.args[0]] = -(value_of(node).itemsize - 1) * usual_count(factors(node)[0])
            excess[source.args[0]] += int(_time_in_int8(node) - _time_in_floats(node))
    return excess


def _multiply_adds(convolution: Node) -> int:
    weight = factors(convolution)[1]
    return usual_count(convolution) * usual_count(weight) // value_of(weight).shape[0]


def _time_in_floats(convolution: Node) -> float:
    result = value_of(convolution)
    moved = result.itemsize * sum(map(usual_count, (*factors(convolution), convolution)))
    return estimated_time(moved, _multiply_adds(convolution), str(result.dtype).removeprefix("torch."))


def _time_in_int8(convolution: Node) -> float:
    x, weight = factors(convolution)
    inputs, result = usual_count(x), usual_count(convolution) * value_of(convolution).itemsize
    is_depthwise = value_of(weight).shape[1] == 1 < value_of(x).shape[1]
    padding = 9 * inputs if is_depthwise else 0  # three channels are read, written and read again
    own = estimated_time(inputs + usual_count(weight) + result, _multiply_adds(convolution), "int8")
    return own + 2 * result + padding


def cheaper_as_floats(graph: Lowering, native: Collection[Node]) -> set[Node]:
    """The codes whose convolutions should read floats."""
    excess = excess_time(graph, native)
    for codes in excess:
        # A residual add in a float convolution's kernel reads only floats, so another kernel must make them.
        adds = [x for dq in codes.users for x in dq.users if x.target is torch.ops.aten.add.Tensor]
        if adds:
            excess[codes] += usual_count(codes) * (1 + value_of(adds[0]).itemsize)
    return set(+excess)


def dequantize_behind(node: Any) -> Any:
    while node.target is not DEQUANTIZE and fusion.is_seen_through(node) and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def warn_of_int8_convolutions(graph: Lowering) -> None:
    native = fusion.native_operands(graph.constants, graph.gm.graph.nodes)
    if excess_time(graph, native).total() > 0:
        way_out = 'leave out prefer="size"' if graph.options.prefer == "size" else "leave out exact_rounding"
        warn(graph.gm.graph, f"{SLOWER_IN_INT8}; {way_out}, to keep them only where they are faster")
