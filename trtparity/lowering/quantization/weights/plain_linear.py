"""Gives a matmul on float weights the form of a linear layer again.

Quantization libraries spell the layer as a matmul of two matrices between reshapes, and the builder fuses
nothing across those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.marks import ORIGIN
from trtparity.graph.nodes import dtype_of, value_of
from trtparity.graph.views import RESHAPES
from trtparity.lowering.rewriter.editor import GraphEditor

aten = torch.ops.aten


def restore_linear(
    graph: GraphEditor, matmul: Any, may_drop: Callable[[Node], bool] = lambda _: False
) -> Node:
    """Returns the layer's node. Besides reshapes, the steps that `may_drop` accepts go too."""
    if matmul.target is not aten.mm.default:
        return matmul

    def is_dropped(node: Node) -> bool:
        return node.target in RESHAPES or may_drop(node)

    inputs = [matmul.args[0]]
    while is_dropped(inputs[-1]):
        inputs.append(inputs[-1].all_input_nodes[0])
    results, bias = [(matmul, None)], None
    while len(results[-1][0].users) == 1:
        (user,) = results[-1][0].users
        if bias is None and _adds_a_bias(graph, user, matmul):
            bias = user.args[1]
        elif not is_dropped(user):
            break
        results.append((user, bias))
    pairs = (
        (x, y, bias) for y, bias in reversed(results[1:]) for x in reversed(inputs) if _fit(x, y, matmul)
    )
    if (found := next(pairs, None)) is None:
        return matmul
    x, y, bias = found
    weight = matmul.args[1]
    if dtype_of(weight) != dtype_of(y):
        weight = graph.call(y, aten._to_copy.default, weight, dtype=dtype_of(y))
    result = layer = graph.call(y, aten.matmul.default, x, weight)
    layer.meta.update({key: matmul.meta[key] for key in matmul.meta.keys() & {ORIGIN}})
    if bias is not None:  # Torch-TensorRT would store one of another rank at the result's size
        row = graph.constants.value(bias).to(dtype_of(y)).reshape([1] * (value_of(y).dim() - 1) + [-1])
        with graph.gm.graph.inserting_before(y):
            stored = graph.add_constant(bias, row)
        result = graph.call(y, aten.add.Tensor, layer, stored)
    graph.replace(y, result)
    return layer


def _adds_a_bias(graph: GraphEditor, node: Any, matmul: Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs or not isinstance(node.args[1], Node):
        return False
    bias, outputs = node.args[1], value_of(matmul).shape[1:]
    is_vector = value_of(bias).shape == outputs and str(value_of(node).shape[-1:]) == str(outputs)
    return graph.constants.is_foldable(bias) and is_vector


def _fit(x: Node, y: Node, matmul: Any) -> bool:
    """Whether the layer takes `x` to the shape and the type of `y`."""
    inputs, outputs = value_of(matmul.args[1]).shape
    rows = list(map(str, value_of(y).shape[:-1]))
    shapes = [list(map(str, value_of(each).shape)) for each in (x, y)]
    return shapes == [[*rows, str(inputs)], [*rows, str(outputs)]] and dtype_of(x) == dtype_of(y)
