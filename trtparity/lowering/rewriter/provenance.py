"""Notes on a rule's new nodes where they came from, for the converters and the report."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node

from trtparity.graph.marks import (
    CONVERSION,
    EQUALS,
    ORIGIN,
    RECIPE,
    REPAIRS,
    WIDE_CONSTANTS,
    Conversion,
    Repair,
)
from trtparity.graph.nodes import packet
from trtparity.lowering.rewriter.editor import GraphEditor
from trtparity.quant import DEQUANTIZE, format_named
from trtparity.registry import Function, Rule, Stage

_emulating: list[tuple[Any, Conversion]] = []
"""No dict, since a user's frontend need not be hashable."""


def emulates(reason: str) -> Callable[[Function], Function]:
    """Makes the report list a frontend's nodes as emulated."""

    def note(frontend: Function) -> Function:
        _emulating.append((frontend, Conversion("emulated", reason)))
        return frontend

    return note


def mark_replacement(graph: GraphEditor, rule: Rule, node: Node, added: list[Node]) -> None:
    if rule.stage is Stage.FRONTEND:
        _mark_frontend(graph, rule, added)
    elif rule.stage is Stage.REPAIR:
        _mark_repair(rule, node, added)
    elif rule.stage is Stage.GPU_WORKAROUND:
        for each in added:
            _inherit(each, node, [CONVERSION])


def _mark_frontend(graph: GraphEditor, rule: Rule, added: list[Node]) -> None:
    conversion = next((each for function, each in _emulating if function is rule.function), None)
    for node in added:
        if conversion:
            node.meta[CONVERSION] = conversion
        is_wide = node.target is DEQUANTIZE and format_named(str(node.args[3])).bits > 8
        if is_wide and ORIGIN in node.meta and graph.constants.is_known(node):
            graph.gm.graph.output_node().meta.setdefault(WIDE_CONSTANTS, []).append(node.meta[ORIGIN])


def _mark_repair(rule: Rule, node: Node, added: list[Node]) -> None:
    summary = rule.name
    if inspect.isroutine(rule.function) and (docstring := inspect.getdoc(rule.function)):
        summary += f" ({docstring.splitlines()[0].removesuffix('.')})"
    repair = Repair(rule.number, id(rule.function), str(packet(node)), summary)
    for each in added:
        each.meta[REPAIRS] = (*node.meta.get(REPAIRS, ()), repair)
        # Torch-TensorRT's passes leave instructions to an op's converter here, such as an attention's scale.
        _inherit(
            each, node, node.meta.keys() - {EQUALS, RECIPE} if each.target is node.target else [CONVERSION]
        )


def _inherit(new: Node, old: Node, keys: Iterable[str]) -> None:
    for key in keys:
        if key in old.meta:
            new.meta.setdefault(key, old.meta[key])
