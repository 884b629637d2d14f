"""The nodes of a type that TensorRT or the target GPU lacks, where no repair found a way around it.

Torch-TensorRT would put such a node into an engine, which then fails to build or rejects its input.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from trtparity import registry
from trtparity._host import host_api
from trtparity._host.builder import capabilities, targets
from trtparity.graph.marks import HELD_BACK, hold_back
from trtparity.graph.nodes import dtype_of
from trtparity.graph.unsupported_dtypes import UNSUPPORTED, result_dtypes, why_unsupported
from trtparity.graph.views import VIEWS, users_behind_views
from trtparity.lowering.rewriter.context import Lowering

aten = torch.ops.aten

_CAST = aten._to_copy.default
_MOVES = {*VIEWS, operator.getitem, aten.sym_size.int}


def touches_bf16(node: Node) -> bool:
    dtypes = (dtype for each in (node, *node.all_input_nodes) for dtype in result_dtypes(each))
    return node.op == "call_function" and torch.bfloat16 in dtypes


def hold_back_bf16_on_old_gpus(graph: Lowering) -> None:
    if not capabilities.has("bf16"):
        reason = f"compute capability {targets.current()} has no bf16; use fp16, as in model.half()"
        for node in filter(touches_bf16, graph.gm.graph.nodes):
            hold_back(node, reason)


def hold_back_unsupported_dtypes(graph: Lowering) -> None:
    settings = graph.settings
    unsupported = [each for each in UNSUPPORTED if each != torch.float64 or not settings.truncate_double]
    # Inside an engine, a wider type stands for these nodes' own. A view keeps that, and a cast ends it.
    widened: set[Node] = set()
    for node in graph.gm.graph.nodes:
        made = [each for each in result_dtypes(node) if each in unsupported]
        read = [
            each
            for each in node.all_input_nodes
            if any(dtype in unsupported for dtype in result_dtypes(each))
        ]
        if not (made or read) or node.op != "call_function" or HELD_BACK in node.meta:
            continue
        if node.target not in _MOVES and not host_api.accepts(node, settings):
            continue
        if _converts(node, made, read, widened):
            if made and graph.may_rewrite(node) and (node.target not in _MOVES or widened.issuperset(read)):
                widened.add(node)
        else:
            dtypes = made or [each for each in result_dtypes(read[0]) if each in unsupported]
            hold_back(node, why_unsupported(dtypes[0]))


def _converts(node: Node, made: list[torch.dtype], read: list[Node], widened: set[Node]) -> bool:
    if node.target in registry.converters or getattr(node.target, "namespace", "aten") != "aten":
        return True  # their converters have checks of their own
    if (node.target in _MOVES or node.target is _CAST) and widened.issuperset(read):
        return True
    if not read:  # `x.sum(dtype=torch.float64).float()` converts
        is_sum = made == [torch.float64] and dtype_of(node.args[0]) == torch.float32
        return is_sum and all(
            user.target is _CAST and dtype_of(user) not in UNSUPPORTED for user in users_behind_views(node)
        )
    # An engine takes uint8 inputs. Converters cast those for a wider result, and add no layer for a clone.
    return all(dtype_of(each) == torch.uint8 for each in read) and (
        not made or node.target is aten.clone.default
    )
