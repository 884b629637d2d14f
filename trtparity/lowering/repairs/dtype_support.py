"""Keeps in PyTorch what reads our results in a type that the host's converters cannot compute on.

The host would put such a node into an engine, which then fails to build or rejects the tensor.
"""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from trtparity._host import seams
from trtparity.graph.layers import operands
from trtparity.graph.marks import HELD_BACK, hold_back
from trtparity.graph.views import VIEWS
from trtparity.lowering.context import Lowering
from trtparity.lowering.repairs.promotion import readers_of_our_integers
from trtparity.lowering.replacing import is_ours

aten = torch.ops.aten
_COPYING = {
    aten.cat,
    aten.flip,
    aten.gather,
    aten.index,
    aten.index_select,
    aten.split,
    aten.split_with_sizes,
}
_FLOAT64 = "it reads a float64 tensor; pass truncate_double=True to compute in float32"
_BYTES = (torch.int8, torch.uint8)
_SHORTS = (torch.int16, torch.uint16)


def _dtypes(node: Node) -> set[Any]:
    return {getattr(value, "dtype", None) for value in pytree.tree_leaves(node.meta.get("val"))}


def _only_moves(node: Node) -> bool:
    return node.target in VIEWS or node.target in (operator.getitem, aten.sym_size.int)


def _objection(source: Node, reader: Node, settings: Any) -> str | None:
    dtypes = _dtypes(source)
    if torch.float64 in dtypes and not settings.truncate_double:
        return _FLOAT64
    narrow = next((each for each in (*_BYTES, *_SHORTS) if each in dtypes), None)
    if narrow is None:
        return None
    if narrow == torch.int8 and getattr(reader.target, "overloadpacket", None) in _COPYING:
        return None
    passes = _only_moves(reader) or reader.target is aten._to_copy.default
    if passes and (narrow in _BYTES or not _stays_in_pytorch(source)):
        return None
    return f"TensorRT cannot compute on {str(narrow).removeprefix('torch.')}; use int32 there"


def _stays_in_pytorch(node: Node) -> bool:
    return HELD_BACK in node.meta or not seams.has_converter(node)


def hold_back_readers(graph: Lowering) -> None:
    gm, settings = graph.gm, graph.settings
    for node in readers_of_our_integers(gm):
        if operands(node) and _dtypes(node) <= {torch.int32, torch.int64}:
            hold_back(node, "TensorRT multiplies no integer matrices; cast the operands to a float type")
    followed: set[Node] = set()
    for node in gm.graph.nodes:
        if not (is_ours(node) or node in followed or HELD_BACK in node.meta):
            continue
        for user in node.users:
            if user.op != "call_function" or is_ours(user):  # ours have their own checks
                continue
            if reason := _objection(node, user, settings):
                hold_back(user, reason)
            elif _only_moves(user) or torch.int8 in _dtypes(user) & _dtypes(node):
                followed.add(user)
