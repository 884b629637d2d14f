"""FBGEMM's MX4 bytes, where a model keeps them as int8 and views them as uint8."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE_MX4


def read_mx4_bytes_as_stored(graph: Lowering) -> None:
    """TensorRT cannot view int8 as uint8, and the decoding takes either."""
    for node in graph.nodes(DEQUANTIZE_MX4):
        view: Any = node.args[0]
        while view.target is torch.ops.aten.view.dtype and _holds_bytes(view.args[0]):
            view = view.args[0]
        node.update_arg(0, view)


def _holds_bytes(node: Node) -> bool:
    return value_of(node).dtype in (torch.int8, torch.uint8)
