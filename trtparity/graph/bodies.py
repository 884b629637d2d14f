"""The graphs that `torch.cond` and `torch.while_loop` hold."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

COND = torch.ops.higher_order.cond
WHILE_LOOP = torch.ops.higher_order.while_loop
ROLES: dict[Any, dict[int, str]] = {
    COND: {1: "true branch", 2: "false branch"},
    WHILE_LOOP: {0: "condition", 1: "body"},
}
"""The arguments that are graphs, by position."""


def holders(node: Any) -> dict[Node, str]:
    """The attribute nodes that hold its graphs, and what each one is."""
    return {node.args[position]: role for position, role in ROLES[node.target].items()}
