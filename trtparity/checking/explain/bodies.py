"""Finds the wrong node inside a branch or a loop, by checking its body as a model of its own."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from trtparity.checking.running.source import op_name, origin_in_model
from trtparity.graph.bodies import COND, ROLES
from trtparity.report import NodeReport, Report

_MOST_TRIPS = 16


def wrong_node_inside(
    row: NodeReport, own: Node, args: Any, is_constant: Callable[[Any], bool], check: Callable[..., Report]
) -> NodeReport:
    """`own` is the model's node, whose `row` was blamed, and `args` are the values of its arguments."""
    captured: Any = own.args[3]
    for position, calls in _calls_of_bodies(own, args):
        constants = [False] * (len(calls[0]) - len(captured)) + list(map(is_constant, captured))
        is_input = [torch.is_tensor(x) and not flag for x, flag in zip(calls[0], constants, strict=True)]
        first, *more = (tuple(itertools.compress(each, is_input)) for each in calls)
        model = _as_a_model(args[position], calls[0], is_input)
        if first and (found := check(model, first, more_inputs=more).first_divergence):
            place = f'in the {ROLES[own.target][position]} of "{row.name}"'
            reason = "; ".join(filter(None, [place, found.reason]))
            return replace(
                found, reason=reason, partition=row.partition, **_origin(args[position], found, row)
            )
    return row


def _origin(body: GraphModule, found: NodeReport, row: NodeReport) -> dict[str, Any]:
    """Exporting a body again loses its source lines, but keeps the names of its nodes."""
    graphs = (each.graph for each in body.modules() if isinstance(each, GraphModule))
    nodes = (
        node
        for graph in graphs
        for node in graph.nodes
        if op_name(node.target) == (found.source_op or found.op)
    )
    alike = sorted(nodes, key=lambda node: node.name != found.name)
    origin = origin_in_model(alike[0]) if alike else row
    return {"module": origin.module or row.module, "line": origin.line or row.line}


def _calls_of_bodies(own: Node, args: Any) -> Iterator[tuple[int, list[Sequence[Any]]]]:
    """The position of each body that eager runs, with the arguments of its calls."""
    if own.target is COND:
        yield 1 if args[0] else 2, [args[3]]
        return
    goes_on, body, state, captured = args
    calls: list[Sequence[Any]] = [(*state, *captured)]
    while len(calls) <= _MOST_TRIPS and goes_on(*calls[-1]):
        calls.append((*body(*calls[-1]), *captured))
    yield 0, calls
    if len(calls) > 1:
        yield 1, calls[:-1]


def _as_a_model(body: GraphModule, example: Sequence[Any], is_input: list[bool]) -> Callable[..., Any]:
    """Weights stay constants, as they are in the engine."""

    def model(*inputs: torch.Tensor) -> Any:
        given = iter(inputs)
        return Interpreter(body).run(
            *(next(given) if flag else x for x, flag in zip(example, is_input, strict=True))
        )

    return model
