"""Keeps bf16 nodes in PyTorch where the target has no bf16. The builder would refuse the whole engine."""

from __future__ import annotations

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity._host import capabilities, targets
from trtparity.graph.marks import hold_back
from trtparity.lowering.context import Lowering


def touches_bf16(node: Node) -> bool:
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return node.op == "call_function" and any(
        getattr(each, "dtype", None) == torch.bfloat16 for each in values
    )


def keep_bf16_in_pytorch(graph: Lowering) -> None:
    if not capabilities.has("bf16"):
        reason = f"compute capability {targets.current()} has no bf16; use fp16, as in model.half()"
        for node in filter(touches_bf16, graph.gm.graph.nodes):
            hold_back(node, reason)
