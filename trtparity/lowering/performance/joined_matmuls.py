"""Joins the float matmuls on one input where an engine has several profiles.

The builder joins them too, but anew for each profile, and then stores the joined weight once for each.
No value changes if the inputs are equal and each weight is a constant matrix. A bias is added to the rounded
product, as it is in Torch-TensorRT's own layer.
"""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host.engines import profiles
from trtparity.graph.equal_nodes import first_equals
from trtparity.graph.layers import factors, layer_kind
from trtparity.graph.nodes import argument, value_of
from trtparity.lowering.quantization.weights.weight_kernels import may_rebuild
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten
_JOINABLE = (aten.linear.default, aten.mm.default, aten.matmul.default)


def is_built_for_several_profiles(node: Node) -> bool:
    return len(profiles.CURRENT.get()) > 1 and layer_kind(node) == "matmul"


def join_matmuls(graph: Lowering) -> None:
    if not graph.settings.immutable_weights:
        return
    equal, by_input = first_equals(graph.gm.graph.nodes, graph.constants), dict[Node, list[Node]]()
    for node in graph.nodes(*_JOINABLE):
        x, weight = factors(node)
        is_float_matrix = value_of(weight).dim() == 2 and value_of(weight).is_floating_point()
        if is_float_matrix and graph.constants.is_foldable(weight) and may_rebuild(graph, node):
            by_input.setdefault(equal[x], []).append(node)
    for layers in by_input.values():
        if len(layers) > 1:
            _join(graph, layers)


def _join(graph: Lowering, layers: list[Node]) -> None:
    def joined(*weights: Tensor) -> Tensor:
        pairs = zip(layers, weights, strict=True)
        return torch.cat([each if node.target is aten.linear.default else each.T for node, each in pairs])

    def part(y: Tensor, start: int, end: int, bias: Tensor | None) -> Tensor:
        return y[..., start:end] if bias is None else y[..., start:end] + bias

    first = layers[0]
    weight = graph.emit(first, joined, *(factors(each)[1] for each in layers))
    # Negating twice is exact, and keeps the builder from moving the slices onto the weight.
    negated = graph.call(first, aten.linear.default, graph.emit(first, torch.neg, factors(first)[0]), weight)
    y = graph.emit(first, torch.neg, negated)
    ends = [0, *accumulate(value_of(each).shape[-1] for each in layers)]
    for node, start, end in zip(layers, ends, ends[1:], strict=False):
        bias = argument(node, "bias") if node.target is aten.linear.default else None
        graph.replace(node, graph.emit(node, part, y, start, end, bias))
