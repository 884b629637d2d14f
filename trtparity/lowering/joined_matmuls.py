"""Joins the float matmuls on one input where an engine has several profiles.

The builder joins them too, but anew for each profile, and then stores the joined weight once for each.
The values stay if each weight is a constant matrix, and each bias a constant vector that stays in the layer:
a product that is rounded before its bias is added may overflow, or lose what the bias would have left.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host import profiles
from trtparity.graph.equal_nodes import first_equals
from trtparity.graph.layers import factors, layer_kind
from trtparity.graph.nodes import argument, value_of
from trtparity.lowering.context import Lowering
from trtparity.lowering.quantization.weight_kernels import may_rebuild

aten = torch.ops.aten
_JOINABLE = (aten.linear.default, aten.mm.default, aten.matmul.default)


def is_built_for_several_profiles(node: Node) -> bool:
    return len(profiles.CURRENT.get()) > 1 and layer_kind(node) == "matmul"


def join_matmuls(graph: Lowering) -> None:
    equal, by_input = first_equals(graph.gm.graph.nodes, graph.constants), dict[Node, list[Node]]()
    for node in graph.nodes(*_JOINABLE) if graph.settings.immutable_weights else ():
        x, weight = factors(node)
        is_float_matrix = value_of(weight).dim() == 2 and value_of(weight).is_floating_point()
        bias = _bias(node)
        has_plain_bias = bias is None or (graph.constants.is_foldable(bias) and value_of(bias).dim() <= 1)
        is_constant = is_float_matrix and graph.constants.is_foldable(weight) and has_plain_bias
        if is_constant and may_rebuild(graph, node):
            by_input.setdefault(equal[x], []).append(node)
    for layers in by_input.values():
        if len(layers) > 1:
            _join(graph, layers)


def _bias(node: Node) -> Any:
    return argument(node, "bias") if node.target is aten.linear.default else None


def _join(graph: Lowering, layers: list[Node]) -> None:
    first, widths = layers[0], [value_of(each).shape[-1] for each in layers]

    def joined(*weights: Tensor) -> Tensor:
        pairs = zip(layers, weights, strict=True)
        return torch.cat([each if node.target is aten.linear.default else each.T for node, each in pairs])

    def negated_bias(*biases: Tensor | None) -> Tensor | None:
        if all(each is None for each in biases):
            return None
        zero = torch.zeros((), dtype=value_of(first).dtype)
        pairs = zip(biases, widths, strict=True)
        return torch.cat([(zero if each is None else -each).expand(width) for each, width in pairs])

    weight = graph.emit(first, joined, *(factors(each)[1] for each in layers))
    bias = graph.emit(first, negated_bias, *map(_bias, layers))
    # Negating twice is exact, and keeps the builder from moving the slices onto the weight.
    x = graph.emit(first, torch.neg, factors(first)[0])
    y = graph.emit(first, torch.neg, graph.call(first, aten.linear.default, x, weight, bias))
    ends = [0, *accumulate(widths)]
    for node, start, end in zip(layers, ends, ends[1:], strict=False):
        graph.replace(node, graph.call(node, aten.slice.Tensor, y, -1, start, end))
