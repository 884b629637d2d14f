"""A node that fails to convert or to build goes to PyTorch, and the compile goes on."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from trtparity._host.engines import offline
from trtparity._host.patches.convert_module import Fault
from trtparity.graph.copying import copy_graph
from trtparity.graph.marks import HELD_BACK, hold_back
from trtparity.lowering.placement.sizes import copy_sizes_into_pytorch

logger = logging.getLogger("trtparity")


class Fallback:
    """Keeps what Torch-TensorRT removes from `gm` while it compiles, so that it can start over."""

    def __init__(self, gm: GraphModule, is_users: Callable[[Node, Any], bool]) -> None:
        """`is_users` says whether a node's converter is the user's own, whose faults they must see."""
        self._gm, self._is_users = gm, is_users
        self._graph = _copied(gm.graph)  # the global partitioner erases the nodes that it moves
        self._children = dict(gm.named_children())
        self._folded = {name: getattr(gm, name) for name in dir(gm) if name.startswith("_frozen_param")}
        self._failed_calls: set[str] = set()
        self._reasons: dict[str, str] = {}

    def find_fault(self, partition: GraphModule, inputs: Sequence[Any], settings: Any) -> Fault | None:
        return offline.find_fault(partition, inputs, settings)

    def hold_back(self, fault: Fault, settings: Any) -> bool:
        culprits = _nodes_at_fault(fault.node)
        if any(self._is_users(each, settings) for each in culprits):
            return False
        names = {each.name for each in culprits}
        free = [
            each for each in self._graph.nodes if each.op == "call_function" and HELD_BACK not in each.meta
        ]
        failed = [each for each in free if each.name in names]
        # A model repeats its layers. Once two equal calls have failed, the others get no attempt each.
        repeated = self._failed_calls.intersection(map(_call, failed))
        self._failed_calls.update(map(_call, failed))
        failed += [each for each in free if repeated and _call(each) in repeated]
        for node in failed:
            hold_back(node, fault.message)
            self._reasons[f"{node.target} (node {node.name!r})"] = fault.message
        return bool(failed)

    def restore(self) -> None:
        for name in dict(self._gm.named_children()).keys() - self._children.keys():
            delattr(self._gm, name)
        for name, value in {**self._children, **self._folded}.items():
            setattr(self._gm, name, value)
        copy_sizes_into_pytorch(self._graph, lambda node: HELD_BACK in node.meta)
        self._gm.graph = _copied(self._graph)

    def note_built(self, partition: GraphModule) -> None:
        """Torch-TensorRT frees folded weights before it serializes an engine. The last one needs no retry."""
        built = {node.name for node in partition.graph.nodes}
        if all(node.name in built for node in self._graph.nodes if node.op == "call_function"):
            self._folded.clear()

    def finish(self) -> None:
        if self._reasons:
            lines = "".join(f"\n  {node}: {reason}" for node, reason in self._reasons.items())
            logger.warning("%d node(s) failed in TensorRT and run in PyTorch:%s", len(self._reasons), lines)


def _copied(graph: Graph) -> Graph:
    """The copies share their `meta`, so that a mark reaches whoever holds the original."""
    copy = copy_graph(graph)
    for node, original in zip(copy.nodes, graph.nodes, strict=True):
        node.meta = original.meta
    return copy


def _nodes_at_fault(node: Node) -> list[Node]:
    """An input or a constant that TensorRT cannot hold is the fault of the nodes that read it."""
    if node.op in ("placeholder", "get_attr"):
        return list(node.users)
    if node.target is operator.getitem:
        return node.all_input_nodes
    return [node] if node.op == "call_function" else []


def _call(node: Node) -> str:
    def kind(each: Node) -> str:
        return f"{each.op == 'get_attr'} {each.meta.get('val')!r:.200}"  # a fake tensor shows dtype and shape

    return f"{node.target} {map_arg((node.args, node.kwargs), kind)}"
