"""Wraps `TRTInterpreter.run_node`, to convert the bodies of branches and loops into the same network.

Torch-TensorRT mistakes such a body for a constant tensor.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on

Observer = Callable[[Node, Any], None]


@contextmanager
def patch() -> Iterator[None]:
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_run = interpreter.run_node

    def run_node(self: Any, node: Node) -> Any:
        if node.op != "get_attr" or not isinstance(body := self.fetch_attr(node.target), GraphModule):
            return stock_run(self, node)
        self.ctx.trtparity_interpreter = self
        self.const_mapping[str(node)] = ((), "graph")  # the interpreter reads this to log a node's arguments
        return body

    with replaced(interpreter, "run_node", run_node), _patching_the_branch_interpreter():
        yield


@only_on(since=(2, 15))
@contextmanager
def _patching_the_branch_interpreter() -> Iterator[None]:
    """The stock converter of `cond` has an interpreter of its own, which the other patches would miss."""
    outer = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    inner = upstream("dynamo.conversion._SubgraphInterpreter:TRTSubgraphInterpreter")
    stock_run_inner = inner.run_node

    def run_inner_node(self: Any, node: Node) -> Any:
        result = stock_run_inner(self, node)
        _show_to_the_observer(self.ctx, node, result)
        return result

    with (
        replaced(inner, "call_function", lambda *args: outer.call_function(*args)),
        replaced(inner, "run_node", run_inner_node),
    ):
        yield


def observing(
    interpreter: Any, run_observed: Callable[[Node], Any], in_bodies: Observer
) -> AbstractContextManager[None]:
    """For `check`, also with the plugin off: this one interpreter runs its nodes through `run_observed`.

    `in_bodies` gets each node of a branch or a loop, with its result.
    """
    interpreter.ctx.trtparity_observer = in_bodies
    return replaced(interpreter, "run_node", run_observed)


def _show_to_the_observer(ctx: Any, node: Node, result: Any) -> None:
    if observe := getattr(ctx, "trtparity_observer", None):
        observe(node, result)


def convert_body(ctx: Any, body: GraphModule, operands: Sequence[Any]) -> list[Any]:
    """The body's layers and errors count as those of the node that holds the body."""
    twin = copy.copy(ctx.trtparity_interpreter)
    vars(twin).pop("run_node", None)  # set by `observing`, and bound to the outer graph
    twin.module, twin.env = body, dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in body.graph.nodes:
        if node.op not in ("placeholder", "output"):
            twin.env[node] = twin.run_node(node)
        _show_to_the_observer(ctx, node, twin.env.get(node))
    return [twin.env[each] for each in pytree.tree_leaves(body.graph.output_node().args)]
