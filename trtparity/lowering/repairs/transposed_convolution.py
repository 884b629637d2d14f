"""Transposed convolutions with a quantized weight, in the forms that the host and the builder take."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.graph.rewriting import Rewriter

aten = torch.ops.aten


def _in_two_dimensions(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any
) -> Any:
    """The host's 1-D one takes only plain constant weights."""
    stride, padding, dilation, transposed, output_padding, groups = geometry
    geometry = ([*stride, 1], [*padding, 0], [*dilation, 1], transposed, [*output_padding, 0], groups)
    return aten.convolution.default(x.unsqueeze(-1), weight.unsqueeze(-1), bias, *geometry).squeeze(-1)


def _in_float32(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *geometry: Any) -> Any:
    """The builder has none in bf16."""
    bias = None if bias is None else bias.float()
    return aten.convolution.default(x.float(), weight.float(), bias, *geometry).to(x.dtype)


def widen_transposed_convolutions(graph: Rewriter) -> None:
    def quantized() -> list[Node]:
        nodes = graph.nodes(aten.convolution.default)
        return [node for node in nodes if node.args[6] and not graph.constants.is_foldable(node.args[1])]

    for node in quantized():
        if value_of(node).dtype == torch.bfloat16:
            graph.replace(node, graph.emit(node, _in_float32, *node.args))
    for node in quantized():
        if value_of(node).dim() == 3:
            graph.replace(node, graph.emit(node, _in_two_dimensions, *node.args))
