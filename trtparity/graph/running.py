"""Runs a graph, or some of its nodes, one node at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node, map_arg

Compute = Callable[[Node, Any, Any], Any]
"""Gives a node's value, from the node and the values of its `args` and `kwargs`."""


class Arguments(NamedTuple):
    """A node's arguments, as they were before an edit of the graph."""

    args: Any
    kwargs: Any
    all_input_nodes: list[Node]


def call_target(node: Any, args: Any, kwargs: Any) -> Any:
    """The plain `Compute` for calls of functions and methods."""
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def evaluate(gm: GraphModule, node: Node, args: Any, kwargs: Any) -> Any:
    """The plain value of any node of `gm` under `run_module`."""
    if node.op in ("placeholder", "output"):
        return args[0]
    if node.op in ("get_attr", "call_module"):
        attribute = operator.attrgetter(str(node.target))(gm)
        return attribute if node.op == "get_attr" else attribute(*args, **kwargs)
    return call_target(node, args, kwargs)


def run_steps(
    steps: Sequence[Node],
    values: dict[Node, Any],
    compute: Compute = call_target,
    *,
    keep: Iterable[Any] = (),
    arguments: Mapping[Node, Arguments] | None = None,
) -> None:
    """Adds each step's value to `values`, and drops each value that is not in `keep` after its last use.

    A step that is in `arguments` reads those in place of its own.
    """
    reads = [(node, (arguments or {}).get(node, node)) for node in steps]
    last_user: dict[Any, Node | None] = {each: node for node, read in reads for each in read.all_input_nodes}
    last_user |= dict.fromkeys(keep)
    for node, read in reads:
        values[node] = compute(node, *map_arg((read.args, read.kwargs), values.__getitem__))
        for each in read.all_input_nodes:
            if last_user[each] is node:
                del values[each]


def run_module(gm: GraphModule, inputs: Sequence[Any], compute: Compute) -> Any:
    """Runs the graph on flat inputs, without the code and hooks around it.

    `compute` sees every node. A placeholder's one argument is its input.
    """
    given = dict(zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=False))
    values: dict[Node, Any] = {}

    def with_inputs(node: Node, args: Any, kwargs: Any) -> Any:
        return compute(node, (given[node],) if node in given else args, kwargs)

    run_steps(list(gm.graph.nodes), values, with_inputs)
    return values[gm.graph.output_node()]
