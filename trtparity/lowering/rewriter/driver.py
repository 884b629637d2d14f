"""Applies the rules of a stage: the first one that accepts a node replaces it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.fx import Node

from trtparity import registry
from trtparity._host import host_api
from trtparity._host.builder.blaming import raised
from trtparity.graph.marks import CONVERSION, HELD_BACK, REPAIRS, Conversion, hold_back
from trtparity.graph.nodes import dtype_of, packet
from trtparity.graph.sizes import shape_env_of
from trtparity.graph.unsupported_dtypes import dtype_refusal
from trtparity.lowering.rewriter.context import Lowering
from trtparity.lowering.rewriter.editor import lacks_value
from trtparity.lowering.rewriter.provenance import mark_replacement
from trtparity.lowering.rewriter.recorder import Recorder, RepairRecorder
from trtparity.lowering.rewriter.results import wrong_result
from trtparity.lowering.rewriter.size_guards import SizeGuard
from trtparity.registry import BUILT_IN, Refusal, Rule, Stage, When


class RuleError(RuntimeError):
    """The code that was to replace a node raised, or returned something that the op does not."""

    def __init__(self, node: Node, rule: Rule, problem: str) -> None:
        super().__init__(f"{_described(rule)} for {node.target} (node {node.name!r}) {problem}")
        self.node = node


def _described(rule: Rule) -> str:
    if rule.stage is Stage.FRONTEND:
        return "the frontend"
    return f"the {'repair' if rule.stage is Stage.REPAIR else 'rule'} {rule.name!r}"


def has_rule(stage: Stage, node: Node) -> bool:
    return any(_matching_rules(stage, node))


def needs_repair(node: Node, unless: Callable[..., Any] | None = None) -> bool:
    return any(rule.function is not unless for rule in _matching_rules(Stage.REPAIR, node))


def has_frontend(node: Node) -> bool:
    return node.op == "call_function" and registry.is_frontend_op(_keys(node.target)[0])


def is_ours(node: Node) -> bool:
    return node.target in registry.converters or has_frontend(node)


def apply_rules(stage: Stage, graph: Lowering, only: When = bool) -> None:
    """Only repairs also get the nodes that their own stage adds."""
    waiting = list(reversed(graph.gm.graph.nodes))
    while waiting:
        if only(node := waiting.pop()):
            added = _rewrite(stage, graph, node)
            if stage is Stage.REPAIR:
                waiting += reversed(added)


@functools.cache
def _keys(op: Any) -> tuple[Any, ...]:
    """All that a rule may call this op, with its own name first."""
    return (str(op), str(op.overloadpacket), *op.tags) if isinstance(op, OpOverload) else (str(op),)


def _matching_rules(stage: Stage, node: Node) -> Iterator[Rule]:
    """The rules whose `when` picks the node, in their order of precedence."""
    if node.op != "call_function" or HELD_BACK in node.meta:
        return
    found = {rule.number: rule for key in _keys(node.target) for rule in registry.rules.get((stage, key), ())}
    for rule in sorted(found.values(), key=Rule.precedence):
        if stage is Stage.REPAIR and not _may_repair(rule, node):
            continue
        try:
            is_picked = _picks(rule, node)
        except Refusal as refusal:
            yield dataclasses.replace(rule, function=_refusing(refusal))
        except Exception as error:
            raise RuleError(node, rule, f"has a `when` that {raised(error)}") from error
        else:
            if is_picked:
                yield rule


def _may_repair(rule: Rule, node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or any(map(lacks_value, (node, *node.all_input_nodes))):
        return False
    # No repair gets a node of the op that it replaced on the way here, so every chain of repairs ends.
    earlier = [each.function_id for each in node.meta.get(REPAIRS, ()) if each.packet == str(packet(node))]
    return id(rule.function) not in earlier


def _picks(rule: Rule, node: Node) -> bool:
    if rule.when is None:
        return True
    if rule.rank == BUILT_IN:
        return bool(rule.when(node))
    with SizeGuard(shape_env_of([node, *node.all_input_nodes])).watching():
        return bool(rule.when(node))


def _refusing(refusal: Refusal) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal

    return refuse


def _is_in_scope(rule: Rule, node: Node, settings: Any) -> bool:
    if rule.scope == "unconverted":
        return node.target not in registry.converters and not host_api.accepts(node, settings)
    has_type = dtype_of(node) != torch.float64 or settings.truncate_double
    return rule.scope == "all" or (has_type and host_api.accepts(node, settings))


def _rewrite(stage: Stage, graph: Lowering, node: Node) -> list[Node]:
    """Returns the nodes that took this one's place. If all its rules refuse, it gets the first reason."""
    if stage is Stage.REPAIR and not node.users:
        return []
    reason, is_vetoed = None, False
    for rule in _matching_rules(stage, node):
        # Such a rule only improves on Torch-TensorRT, whereas nothing else converts a frontend's op.
        is_our_fix = rule.rank == BUILT_IN and stage is not Stage.FRONTEND
        # Our own repairs know nothing of the fault that made someone else's refuse.
        if not graph.may_rewrite(node) or (is_our_fix and is_vetoed):
            break
        if not _is_in_scope(rule, node, graph.settings):
            continue
        if rule.scope == "unconverted" and (unsupported := dtype_refusal(node, graph.settings)):
            reason = reason or unsupported
            continue
        try:
            return _replace(graph, node, rule)
        except Refusal as refusal:
            if not (is_our_fix and node.target in registry.converters):  # those have checks of their own
                reason = reason or str(refusal) or f"{_described(rule)} refuses it"
                is_vetoed = not is_our_fix
        except RuleError as error:
            if not is_our_fix:  # its author must see it
                raise
            reason = reason or str(error)
    if reason and stage is Stage.FRONTEND:  # a user's converter may still take the node
        node.meta[CONVERSION] = Conversion("refused", reason)
    elif reason:
        hold_back(node, reason)
    return []


def _replace(graph: Lowering, node: Node, rule: Rule) -> list[Node]:
    with graph.collecting(node) as added:
        try:
            result = _call(graph, node, rule)
        except Refusal:
            raise
        except Exception as error:
            raise RuleError(node, rule, raised(error)) from error
        if problem := wrong_result(rule.stage, node, result):
            raise RuleError(node, rule, problem)
        is_alias = isinstance(result, Node) and (result in node.all_input_nodes or result.op == "get_attr")
        if is_alias and rule.stage is Stage.REPAIR:  # the op returns a new tensor
            result = graph.call(node, torch.ops.aten.clone.default, result)
    mark_replacement(graph, rule, node, added)
    graph.replace(node, result)
    return added


def _call(graph: Lowering, node: Node, rule: Rule) -> Any:
    if rule.stage in (Stage.NORMALIZATION, Stage.LATE_DECOMPOSITION):  # these must not fold constants
        return rule.function(graph, node)
    function = rule.function if rule.scope == "all" else functools.partial(rule.function, node)
    recorder = RepairRecorder if rule.stage is Stage.REPAIR else Recorder
    return recorder(graph, node).record(function, node.args, node.kwargs)
