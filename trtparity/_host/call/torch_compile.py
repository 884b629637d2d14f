"""Under `torch.compile`, Torch-TensorRT lets a graph see only clones of its inputs, buffers included.

So its writes are lost, and a view that it returns, as at a graph break, is a view of nothing.
"""

from __future__ import annotations

import copy
import operator
import warnings
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_float
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from trtparity._host.call.guards import overlapping
from trtparity._host.call.signature import Signature, outputs_of, read_early
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _viewed(node: Any) -> list[Any]:
    """The node, and those whose memory it shares, back to the one that owns it."""
    pair = (node, *node.args[:1]) if isinstance(node, Node) else ()
    tensors: list[Any] = [next(iter(pytree.tree_leaves(_example(each))), None) for each in pair]
    is_view = (
        len(pair) == 2
        and all(map(torch.is_tensor, tensors))
        and len({StorageWeakRef(each.untyped_storage()) for each in tensors}) == 1
    )
    return [node, *_viewed(node.args[0])] if is_view else [node]


def _views_to_replay(results: list[Any]) -> set[Node]:
    """Those that share memory with an input or with another result."""
    chains = [_viewed(each) for each in results if isinstance(each, Node)]
    owners = [chain[-1] for chain in chains]
    shared = (chain for chain in chains if chain[-1].op == "placeholder" or owners.count(chain[-1]) > 1)
    return {node for chain in shared for node in chain[:-1]}


def _caller(gm: GraphModule, views: set[Node]) -> tuple[Graph, list[Node]]:
    """A graph that calls `compiled` and makes the views; and what `compiled` must return."""
    graph, computed = Graph(), list[Node]()
    twins = {node: graph.placeholder(node.name) for node in gm.graph.find_nodes(op="placeholder")}
    call = graph.call_module("compiled", tuple(twins.values()))

    def twin(node: Any) -> Node:
        if node in views and _example(node) is _example(node.args[0]):  # it works in place
            return twin(node.args[0])
        if node in views and node not in twins:
            twins[node] = graph.node_copy(node, twin)
        elif node not in twins:
            twins[node] = graph.call_function(operator.getitem, (call, len(computed)))
            computed.append(node)
        return twins[node]

    graph.output(torch.fx.map_arg(tuple(outputs_of(gm.graph)), twin))
    return graph, computed


def _guarded(compiled: GraphModule, eager: GraphModule, inputs: list[Node], written: list[Node]) -> Any:
    """Dynamo does not guard on shared memory, and at a graph break the caller has no say in it."""
    # Only a write makes a parameter worth the time.
    watched = {
        node.name: at
        for at, node in enumerate(inputs)
        if written and (node in written or not isinstance(_example(node), torch.nn.Parameter))
    }
    names = {node.name for node in written}

    @torch.no_grad()
    def call(*given: Any) -> Any:
        if pair := overlapping({name: given[at] for name, at in watched.items()}, names):
            warnings.warn(
                f"the model writes to {pair[0]}, which shares memory with {pair[1]}, so this graph runs "
                "in PyTorch; pass a clone of one",
                stacklevel=1,
            )
            return eager(*given)
        return compiled(*given)

    return call


@only_on(since=(2, 12))
def keeping_clones_and_items() -> AbstractContextManager[None]:
    """It drops every `clone`, and takes each `item()` of an input at its first call's value, for good."""

    def freeze_with_guards(gm: GraphModule, *_: Any) -> GraphModule:
        for node in [each for each in gm.graph.nodes if each.target == "item"]:
            if (
                isinstance(number := _example(node), torch.SymFloat) and number.node.has_hint()
            ):  # a Python float
                node.replace_all_uses_with(guard_float(number))
                gm.graph.erase_node(node)
        gm.recompile()
        return gm

    return replaced(upstream("dynamo.backend.backends"), "fold_get_attr_item_calls", freeze_with_guards)


def keeping_writes_and_views() -> AbstractContextManager[None]:
    stock_backend = upstream("dynamo.backend.backends:_pretraced_backend")

    def backend(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        inputs = gm.graph.find_nodes(op="placeholder")
        # Each write that Dynamo traced has raised the version of its fake tensor.
        written = [node for node in inputs if getattr(_example(node), "_version", 0)]
        views = _views_to_replay(outputs_of(gm.graph))
        read_early.set(Signature(written=[inputs.index(node) for node in written]))
        if not written and not views:
            return stock_backend(gm, *args, **kwargs)
        eager, (caller, computed) = GraphModule(gm, copy.deepcopy(gm.graph)), _caller(gm, views)
        gm.graph.output_node().args = ((*computed, *written),)
        gm.recompile()
        compiled = stock_backend(gm, *args, **kwargs)
        if compiled is gm:  # it has failed, and said so
            return eager
        return _guarded(GraphModule({"compiled": compiled}, caller), eager, inputs, written)

    return replaced(upstream("dynamo.backend.backends"), "_pretraced_backend", backend)
