"""Which nodes are known at compile time, and their values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trtparity.graph.memory import release_freed_memory
from trtparity.graph.nodes import argument, schema
from trtparity.graph.running import Compute, call_target, run_steps
from trtparity.quant import DEQUANTIZE


def is_pure(node: Node) -> bool:
    if schema(node) is None:
        return getattr(node.target, "__module__", None) in ("_operator", "builtins", "math")
    tags: list[torch.Tag] = getattr(node.target, "tags", [])
    return not schema(node).is_mutable and torch.Tag.nondeterministic_seeded not in tags


def _returns_alias(node: Node) -> bool:
    if schema(node) is None:
        return node.target is operator.getitem
    # Torch-TensorRT writes a reshape as this op, and may turn it back.
    return node.target is torch.ops.aten._reshape_copy.default or any(
        x.alias_info for x in schema(node).returns
    )


def base_of(node: Any) -> Node:
    """The node whose memory this one's tensor may lie in."""
    while _returns_alias(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    base: Node = node
    return base


def written_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes whose tensors some op changes in place."""
    for node in nodes:
        for declared in schema(node).arguments if schema(node) and schema(node).is_mutable else ():
            if declared.alias_info and declared.alias_info.is_write:
                written = argument(node, declared.name)
                while isinstance(written, Node):  # a write to a view changes its base
                    yield written
                    written = written.args[0] if _returns_alias(written) else None


def with_ancestors(root: Node) -> list[Node]:
    """All that `root` is computed from, each once and after its inputs, and then `root`."""
    order: dict[Node, None] = {}
    waiting = [root]
    while waiting:
        if missing := [each for each in waiting[-1].all_input_nodes if each not in order]:
            waiting.extend(missing)
        else:
            order[waiting.pop()] = None
    return list(order)


def _is_large(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and isinstance(value.numel(), int) and value.numel() >= 2**20


class Constants:
    """Values are computed on demand and not kept, so that no more than one weight is ever in float."""

    def __init__(
        self, nodes: Iterable[Node], stored: Callable[[Node], Any], device: str | None = None
    ) -> None:
        """`stored` gives the tensor that the model holds for an attribute or a placeholder, if any."""
        nodes = list(nodes)
        self.stored, self._device, self._written = stored, device, set(written_nodes(nodes))
        self._known: set[Node] = set()
        self._narrow: set[Node] = set()
        for node in nodes:
            self.classify(node)

    @staticmethod
    def of(gm: GraphModule) -> Constants:
        """Its values are on the CPU, wherever the module's tensors are."""

        def attribute(node: Any) -> Any:
            return operator.attrgetter(node.target)(gm) if node.op == "get_attr" else None

        return Constants(gm.graph.nodes, attribute, device="cpu")

    def classify(self, node: Node) -> None:
        """Call it for each new node, after its inputs."""
        inputs = node.all_input_nodes
        if node.op in ("get_attr", "placeholder"):
            known = isinstance(self.stored(node), torch.Tensor)
        else:
            known = (
                node.op == "call_function" and is_pure(node) and all(each in self._known for each in inputs)
            )
        if known and node not in self._written:
            self._known.add(node)
            if node.target is DEQUANTIZE or any(each in self._narrow for each in inputs):
                self._narrow.add(node)

    def spread_from(self, narrow: Node) -> None:
        """Call it when a narrow node has taken over the users of a foldable one."""
        waiting = list(narrow.users)
        while waiting:
            if self.is_foldable(node := waiting.pop()):
                self._narrow.add(node)
                waiting.extend(node.users)

    def is_known(self, node: Any) -> bool:
        return node in self._known

    def is_foldable(self, node: Any) -> bool:
        """Known, and not made from a narrow weight, which folding would turn into floats."""
        return node in self._known and node not in self._narrow

    def value(self, root: Node, compute: Compute = call_target) -> Any:
        """The result may be the model's own tensor: never write to it."""

        def stored_or_computed(node: Node, args: Any, kwargs: Any) -> Any:
            return compute(node, args, kwargs) if node.op == "call_function" else self._load(node)

        if _is_large(root):
            release_freed_memory()
        # Decoding a packed weight takes dozens of steps as large as the weight, so none is kept.
        values: dict[Node, Any] = {}
        run_steps(with_ancestors(root), values, stored_or_computed)
        return values[root]

    def _load(self, node: Node) -> Any:
        value = self.stored(node)
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().to(self._device) if self._device else value.detach()
