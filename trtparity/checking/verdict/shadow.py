"""Eager PyTorch, following a run of the compiled model.

Once a node's compiled value has been judged, eager goes on from that value. So each node is judged on the
same inputs that it got, and no error is passed on to the next one.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.running.source import Source
from trtparity.checking.verdict.compare import precision_of
from trtparity.checking.verdict.rounding import in_float64
from trtparity.graph.running import Compute, run_steps
from trtparity.graph.views import VIEWS


class Segment(NamedTuple):
    """A node, with the nodes before it that have no value in the compiled model, such as fused ones."""

    steps: list[Node]
    given: dict[Node, Any]
    unrounded: dict[Node, Any]
    """Those of the given values that the engine holds in a wider type than eager."""
    compute: Compute

    @property
    def computed(self) -> list[Node]:
        return [
            each for each in self.steps if each.target not in VIEWS and each.target is not operator.getitem
        ]

    @torch.no_grad()
    def run(self, changed: dict[Node, Any] | None = None, compute: Compute | None = None) -> Any:
        values = {**self.given, **(changed or {})}
        run_steps(self.steps, values, compute or self.compute)
        return values[self.steps[-1]]

    def exact(self, changed: dict[Node, Any] | None = None, *, casts: bool = True) -> Any:
        compute = functools.partial(in_float64, self.compute, casts=casts)
        result = self.run({**self.unrounded, **(changed or {})}, compute)
        return result[0] if isinstance(result, tuple | list) else result


class Shadow:
    def __init__(self, source: Source, inputs: Sequence[Any], before: Mapping[str, Any]) -> None:
        self._constants, self._values = source.constants, source.start(inputs, before)
        self._compute, self._unrounded = source.compute, dict[Node, Any]()
        self._places = {node: place for place, node in enumerate(source.steps)}
        self._waiting_users = {node: len(node.users) for node in source.nodes.values()}
        self._done: set[Node] = set()
        for node in source.nodes.values():
            if not node.users and node.op != "output":  # an assertion, or a write to an input
                self._finish(node)

    @property
    def values(self) -> Mapping[Node, Any]:
        return self._values

    def awaits(self, node: Node) -> bool:
        """Whether the node has no value yet, and something still needs one."""
        return node not in self._done

    def segment(self, node: Any) -> Segment:
        """The node may also be one that has its value already."""
        steps, given, waiting = set(), {}, [node]
        while waiting:
            each = waiting.pop()
            if each in self._values:
                given[each] = self._values[each]
            elif each in given or each in steps:
                continue
            elif each is not node and self._constants.is_known(each) and not self._follows_a_value(each):
                given[each] = self._constants.value(each)
            else:
                steps.add(each)
                waiting += each.all_input_nodes
        unrounded = {each: self._unrounded[each] for each in given if each in self._unrounded}
        return Segment(sorted(steps, key=self._places.__getitem__), given, unrounded, self._compute)

    def _follows_a_value(self, node: Node) -> bool:
        return all(each in self._values for each in node.all_input_nodes)

    def adopt(self, node: Node, value: Any, unrounded: Any = None) -> None:
        self._values[node] = value
        if unrounded is not None:
            self._unrounded[node] = unrounded
        self._finish(node)

    def _finish(self, node: Node) -> None:
        """Drops the values that nothing needs any more."""
        finished = [node]
        while finished:
            if (node := finished.pop()) not in self._done:
                self._done.add(node)
                for each in node.all_input_nodes:
                    self._waiting_users[each] -= 1
                    if not self._waiting_users[each] and each.op != "get_attr":
                        self._values.pop(each, None)
                        self._unrounded.pop(each, None)
                        finished.append(each)


class BodyShadow(Shadow):
    """For a branch or a loop's body. Its inputs arrive during the run, and anew on each trip."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, (), {})
        self._inputs, self._nodes = source.inputs, source.nodes.values()

    def enter(self, node: Node, value: Tensor) -> None:
        """What was computed from the input's last value is dropped."""
        stale = {node}
        for each in self._nodes:
            if each is node or not stale.isdisjoint(each.all_input_nodes):
                stale.add(each)
                self._values.pop(each, None)
                self._unrounded.pop(each, None)
        traced = node.meta.get("val")
        if not isinstance(traced, Tensor):
            self.adopt(node, value.item())
        elif traced.is_complex() == value.is_complex():
            value = value if traced.dim() else value.reshape(())
            is_wider = precision_of(value) and precision_of(traced) and value.itemsize > traced.itemsize
            self.adopt(node, value.to(traced.dtype), value if is_wider else None)

    def awaits(self, node: Node) -> bool:
        """A layer that reads none of a node's inputs may run before those are there."""
        return node not in self._values and set(self.segment(node).steps).isdisjoint(self._inputs)

    def _finish(self, node: Node) -> None:
        """A later trip may need any value again."""
