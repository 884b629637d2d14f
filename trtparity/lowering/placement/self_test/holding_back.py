"""Tries each distinct node that Torch-TensorRT's own converters get, and keeps the wrong ones in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from trtparity._host import host_api
from trtparity._host.call.signature import is_refused
from trtparity.graph.marks import UNTESTED, hold_back, warn
from trtparity.graph.node_shapes import NodeShapes, form_of
from trtparity.graph.nodes import is_number, schema
from trtparity.graph.sizes import Point, is_dynamic
from trtparity.lowering.placement.self_test.points import points_of
from trtparity.lowering.placement.self_test.samples import NoSample, is_exact
from trtparity.lowering.placement.self_test.shrinking import (
    Resizing,
    resized_form,
    shrinking,
    without_long_sizes,
)
from trtparity.lowering.placement.self_test.trial import MOST_ELEMENTS, Trial, largest_tensor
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
    trials, shape_env = _Trials(graph), graph.fake_mode.shape_env
    outcomes: dict[Any, str | bool] = {}
    wrong: dict[Any, list[Node]] = {}
    # A converter's comparison of a size must not narrow its range.
    with shape_env.suppress_guards() if shape_env else nullcontext():
        for node in filter(needs_a_trial, graph.gm.graph.nodes):
            if not graph.converts(node) or not host_api.has_stock_converter(node, graph.settings):
                continue
            if (form := form_of(node)) not in outcomes:
                outcomes[form] = trials.outcome(node)
            if isinstance(fault := outcomes[form], str):
                hold_back(node, fault)
                wrong.setdefault(form, []).append(node)
            elif not fault:
                node.meta[UNTESTED] = True
    if wrong:
        _tell(graph, [(nodes, str(outcomes[form])) for form, nodes in wrong.items()])


class _Trials:
    def __init__(self, graph: Lowering) -> None:
        self._graph, self._points = graph, points_of(graph.gm.graph)
        self._passed: set[Any] = set()

    def outcome(self, node: Node) -> str | bool:
        """What differs, or else whether anything was compared."""
        values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
        known = [each for each in values if each is not None]
        if has_free_unbacked_symbols(known) or any(
            torch.is_tensor(x) and x.dtype not in _DTYPES for x in known
        ):
            return False
        is_static = not any(is_dynamic(*getattr(each, "shape", [each])) for each in values)
        points = self._points[:1] if is_static else self._points
        # A converter that raises does so again in the compile, which then falls back with its message.
        with suppress(Exception):
            if not is_number(node) and not is_exact(node):
                return self._once(node, without_long_sizes(node), lambda: self._whole(node, points))
            if largest_tensor(node, points[0]) <= MOST_ELEMENTS:
                return self._whole(node, points)
            resizing = shrinking(node, points[0])
            if min(largest_tensor(node, each, resizing) for each in points) > MOST_ELEMENTS:
                return False if is_static else self._whole(node, points)
            return self._once(node, resizing, lambda: self._shrunk(node, resizing, points))
        return False

    def _once(self, node: Node, resizing: Resizing, trial: Callable[[], str | bool]) -> str | bool:
        """A pass holds for the nodes that differ only in long axes. A fault is only the node's own."""
        form = resized_form(node, resizing)
        outcome = form in self._passed or trial()
        if outcome is True:
            self._passed.add(form)
        return outcome

    def _whole(self, node: Node, points: Sequence[Point]) -> str | bool:
        return self._tried(Trial(self._graph, node), points)

    def _shrunk(self, node: Node, resizing: Resizing, points: Sequence[Point]) -> str | bool:
        """A fault counts once the node shows it at its own size: `roll` may only fail on a short axis."""
        outcome = self._tried(Trial(self._graph, node, resizing), points)
        if isinstance(outcome, bool):
            return outcome
        return self._tried(Trial(self._graph, node), points, largest_tensor(node, points[0]))

    def _tried(self, trial: Trial, points: Sequence[Point], most_elements: int = MOST_ELEMENTS) -> str | bool:
        was_compared = False
        for point in points:
            with suppress(NoSample, ArithmeticError):
                if (fault := trial.fault_at(point, most_elements)) and self._model_runs_at(point):
                    return fault
                was_compared |= not fault
        return was_compared

    def _model_runs_at(self, point: Point) -> bool:
        """A guard may refuse the sizes, or another node, as a pooling does an input below its window."""
        gm = self._graph.gm
        return not is_refused(gm, point) and NodeShapes(gm, self._points[0]).keep_their_elements(point)


def _tell(graph: Lowering, wrong: list[tuple[list[Node], str]]) -> None:
    count = sum(len(nodes) for nodes, _ in wrong)
    lines = "".join(f"\n  {nodes[0].target} (node {nodes[0].name!r}): {fault}" for nodes, fault in wrong)
    finding = f"Torch-TensorRT would compute {count} node(s) wrongly"
    if graph.settings.require_full_compilation:
        raise RuntimeError(f"{finding}; without require_full_compilation, they run in PyTorch:{lines}")
    warn(graph.gm.graph, f"{finding}, so they run in PyTorch:{lines}")
