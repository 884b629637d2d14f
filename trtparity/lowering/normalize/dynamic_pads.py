"""Keeps a pad by dynamic amounts out of Torch-TensorRT's `fuse_pad_into_convolution`, which raises on it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.lowering.rewriter.context import Lowering
from trtparity.registry import Stage, rule

aten = torch.ops.aten


def _reads_a_dynamic_pad(node: Node) -> bool:
    pad: Any = node.args[0]
    return pad.target is aten.constant_pad_nd.default and any(isinstance(each, Node) for each in pad.args[1])


@rule(aten.convolution.default, stage=Stage.NORMALIZATION, when=_reads_a_dynamic_pad)
def separate_pad_from_convolution(graph: Lowering, node: Node) -> Node:
    """In an engine, the clone between the two costs nothing."""
    padded = graph.call(node, aten.clone.default, node.args[0])
    return graph.call(node, node.target, padded, *node.args[1:])
