"""Tries each distinct node that Torch-TensorRT's own converters get, and keeps the wrong ones in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from trtparity._host import host_api
from trtparity.graph.marks import UNTESTED, hold_back, warn
from trtparity.graph.node_shapes import NodeShapes, form_of
from trtparity.graph.nodes import schema
from trtparity.graph.sizes import Point, is_dynamic
from trtparity.lowering.placement.self_test.points import points_of
from trtparity.lowering.placement.self_test.samples import NoSample, is_exact
from trtparity.lowering.placement.self_test.trial import MOST_ELEMENTS, Trial
from trtparity.lowering.rewriter.context import Lowering

_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
"""Inside an engine, the others may be held in a wider type, which one node alone does not show."""


def needs_a_trial(node: Node) -> bool:
    """A static shape is held to the node's own when the node is converted."""
    value = node.meta.get("val")
    if node.op != "call_function" or not node.users or value is None:
        return False
    if isinstance(value, torch.SymInt):
        return node.target is not torch.ops.aten.sym_size.int
    results = [each for each in pytree.tree_leaves(value) if torch.is_tensor(each)]
    return bool(schema(node) and results) and (is_exact(node) or any(is_dynamic(*x.shape) for x in results))


def hold_back_wrong_conversions(graph: Lowering) -> None:
    points, shape_env = points_of(graph.gm.graph), graph.fake_mode.shape_env
    outcomes: dict[Any, str | bool] = {}
    wrong: dict[Any, list[Node]] = {}
    # A converter's comparison of a size must not narrow its range.
    with shape_env.suppress_guards() if shape_env else nullcontext():
        for node in filter(needs_a_trial, graph.gm.graph.nodes):
            if not graph.converts(node) or not host_api.has_stock_converter(node, graph.settings):
                continue
            if (form := form_of(node)) not in outcomes:
                outcomes[form] = _tried(graph, node, points)
            if isinstance(fault := outcomes[form], str):
                hold_back(node, fault)
                wrong.setdefault(form, []).append(node)
            elif not fault:
                node.meta[UNTESTED] = True
    if wrong:
        _tell(graph, [(nodes, str(outcomes[form])) for form, nodes in wrong.items()])


def _tried(graph: Lowering, node: Node, points: Sequence[Point]) -> str | bool:
    """What differs, or else whether anything was compared."""
    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    tensors = [each for each in values if torch.is_tensor(each)]
    known = [each for each in values if each is not None]
    if has_free_unbacked_symbols(known) or any(each.dtype not in _DTYPES for each in tensors):
        return False
    is_static = not any(is_dynamic(*getattr(each, "shape", [each])) for each in values)
    if is_static and any(each.numel() > MOST_ELEMENTS for each in tensors):
        return False
    was_compared = False
    # A converter that raises does so again in the compile, which then falls back with its message.
    with suppress(Exception):
        trial = Trial(graph, node)
        for point in points[:1] if is_static else points:
            with suppress(NoSample, ArithmeticError):
                if (fault := trial.fault_at(point)) and _model_runs_at(graph, point, example=points[0]):
                    return fault
                was_compared |= not fault
    return was_compared


def _model_runs_at(graph: Lowering, point: Point, example: Point) -> bool:
    """Another node may refuse the sizes, as a pooling does an input shorter than its window."""
    return all(each.keeps_elements for each in NodeShapes(graph.gm, example).mismatches(point))


def _tell(graph: Lowering, wrong: list[tuple[list[Node], str]]) -> None:
    count = sum(len(nodes) for nodes, _ in wrong)
    lines = "".join(f"\n  {nodes[0].target} (node {nodes[0].name!r}): {fault}" for nodes, fault in wrong)
    finding = f"Torch-TensorRT would compute {count} node(s) wrongly"
    if graph.settings.require_full_compilation:
        raise RuntimeError(f"{finding}; without require_full_compilation, they run in PyTorch:{lines}")
    warn(graph.gm.graph, f"{finding}, so they run in PyTorch:{lines}")
