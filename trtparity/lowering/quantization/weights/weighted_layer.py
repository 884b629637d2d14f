"""Linear layers and convolutions, as the passes that rebuild them see them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from trtparity.graph.layers import factors, is_convolution
from trtparity.graph.nodes import argument, value_of
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten


class WeightedLayer(NamedTuple):
    """A linear layer or a convolution, whichever op spells it."""

    node: Node
    bias: Any
    summed_axes: list[int]
    """The weight's axes that each output sums over."""
    padding: list[int]
    """As `constant_pad_nd` takes it."""

    @staticmethod
    def of(node: Node) -> WeightedLayer | None:
        if len(factors(node)) != 2:
            return None
        rank = value_of(factors(node)[1]).dim()
        if node.target is aten.convolution.default:
            if argument(node, "transposed"):
                return None
            before = after = (list(argument(node, "padding")) * rank)[: rank - 2]
        elif is_convolution(node):
            before, after = argument(node, "pre_padding"), argument(node, "post_padding")
        elif rank != 2 or any(node.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta")):
            return None
        elif node.target is aten.linear.default:
            return WeightedLayer(node, argument(node, "bias"), [1], [])
        else:
            return WeightedLayer(node, node.args[0] if node.target is aten.addmm.default else None, [0], [])
        padding = [amount for pair in reversed(list(zip(before, after, strict=True))) for amount in pair]
        return WeightedLayer(node, argument(node, "bias"), list(range(1, rank)), padding)

    @property
    def input(self) -> Node:
        return factors(self.node)[0]

    @property
    def weight(self) -> Node:
        return factors(self.node)[1]

    def per_output(self, vector: torch.Tensor) -> torch.Tensor:
        """One value per output channel, shaped to broadcast against the result."""
        return vector.reshape(-1, *[1] * len(self.summed_axes[1:])) if self.padding else vector

    def without_bias(self, graph: Lowering, weight: Node) -> Node:
        """Inserts this layer on another weight."""
        node = self.node
        if is_convolution(node) or node.target is aten.linear.default:
            return graph.call(node, node.target, self.input, weight, None, *node.args[3:])
        return graph.call(node, aten.matmul.default, self.input, weight)

    def unpadded(self, graph: Lowering, x: Node, weight: Node) -> Node:
        """Inserts this layer on other operands, without its padding and its bias."""
        node = self.node
        if is_convolution(node):
            stride, dilation, groups = (argument(node, name) for name in ("stride", "dilation", "groups"))
            zeros = [0] * len(self.summed_axes[1:])
            geometry = (stride, zeros, dilation, False, zeros, groups)
            return graph.call(node, aten.convolution.default, x, weight, None, *geometry)
        if node.target is aten.linear.default:
            return graph.call(node, aten.linear.default, x, weight, None)
        return graph.call(node, aten.matmul.default, x, weight)
