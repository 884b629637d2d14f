"""Lets the interpreter convert the graphs of branches and loops into the network that it is building."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host import releases
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on
from trtparity.graph.bodies import ROLES


@contextmanager
def converting_bodies() -> Iterator[None]:
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_run = interpreter.run_node

    def run_node(self: Any, node: Node) -> Any:
        if node.op != "get_attr" or not isinstance(body := self.fetch_attr(node.target), GraphModule):
            return stock_run(self, node)
        self.ctx.trtparity_interpreter = self
        self.const_mapping[str(node)] = ((), "graph")  # which it reads to log a node's arguments
        return body

    with ExitStack() as stack:
        stack.enter_context(_keeping_the_values_of_bodies())
        stack.enter_context(replaced(interpreter, "run_node", run_node))
        if not releases.is_before(2, 15):
            # Its converter of `cond` has an interpreter of its own, which would miss our other patches.
            inner = upstream("dynamo.conversion._SubgraphInterpreter:TRTSubgraphInterpreter", since=(2, 15))
            stack.enter_context(
                replaced(inner, "call_function", lambda *args: interpreter.call_function(*args))
            )
            run_inner = inner.run_node
            stack.enter_context(
                replaced(inner, "run_node", lambda self, node: _noted(self.ctx, node, run_inner(self, node)))
            )
            # Only its call for each branch goes through this name. Those are lowered by then.
            passes = upstream("dynamo.lowering.passes._aten_lowering_pass")
            skip = functools.wraps(passes.post_lowering)(lambda branch, settings: branch)
            stack.enter_context(replaced(passes, "post_lowering", skip))
        yield


@only_on(since=(2, 14))
def _keeping_the_values_of_bodies() -> AbstractContextManager[None]:
    """Its updater of fake values raises on a body that carries a number or returns a constant."""
    updater = upstream("dynamo.lowering.passes._FakeTensorUpdater:FakeTensorUpdater")
    stock_update = updater.incremental_update

    def incremental_update(self: Any, fake_mode: Any) -> Any:
        with ExitStack() as hidden:
            for node in (each for each in self.gm.graph.nodes if each.target in ROLES):
                hidden.callback(setattr, node, "target", node.target)
                node.target = lambda *_, value=node.meta["val"]: value
            return stock_update(self, fake_mode)

    return replaced(updater, "incremental_update", incremental_update)


def _noted(ctx: Any, node: Node, result: Any) -> Any:
    """A build for `check` keeps the tensor of each node in a body, to compare its values."""
    if note := getattr(ctx, "trtparity_note_in_a_body", None):
        note(node, result)
    return result


def convert_body(ctx: Any, body: GraphModule, operands: Sequence[Any]) -> list[Any]:
    """Its layers, and their faults, count as those of the node that holds the body."""
    twin = copy.copy(ctx.trtparity_interpreter)
    vars(twin).pop("run_node", None)  # with which a build notes each node's layers
    twin.module, twin.env = body, dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in body.graph.nodes:
        if node.op not in ("placeholder", "output"):
            twin.env[node] = twin.run_node(node)
        _noted(ctx, node, twin.env.get(node))
    return [twin.env[each] for each in pytree.tree_leaves(body.graph.output_node().args)]
