"""Ops that move elements without computing on them, before decomposition and after it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten

RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.view_copy.default),
    *(aten.reshape.default, aten._reshape_copy.default, aten.flatten.using_ints, aten.unflatten.int),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
    *(aten.alias.default, aten.clone.default, aten.contiguous.default, aten.detach.default),
}
"""They keep every element, in its order."""
TRANSPOSES = {aten.permute.default, aten.transpose.int, aten.t.default, aten.numpy_T.default, aten.mT.default}
REARRANGEMENTS = {*RESHAPES, *TRANSPOSES, aten.expand.default}
"""They keep every element."""
VIEWS = {*REARRANGEMENTS, aten.select.int, aten.slice.Tensor}


def behind_views(node: Any) -> tuple[Node, list[Node]]:
    """The node that `node` is a view of, and the views from there on."""
    views: list[Node] = []
    while node.target in VIEWS:
        views.insert(0, node)
        node = node.args[0]
    return node, views


def users_behind_views(node: Node) -> list[Node]:
    """Who computes on the node's elements, or returns them."""
    users, waiting = [], list(node.users)
    while waiting:
        user = waiting.pop()
        if user.target in VIEWS:
            waiting.extend(user.users)
        elif user.target is not aten.sym_size.int:
            users.append(user)
    return users
