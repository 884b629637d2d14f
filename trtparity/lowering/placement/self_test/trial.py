"""One node alone as a network, beside eager."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from trtparity._host.engines.trial_network import TrialNetwork
from trtparity.graph.node_shapes import mismatch_at
from trtparity.graph.nodes import is_number, value_of
from trtparity.graph.sizes import Point, number_at, shape_at
from trtparity.lowering.placement.self_test.samples import NoSample, draws, is_exact, sample
from trtparity.lowering.placement.self_test.shrinking import Resizing
from trtparity.lowering.rewriter.context import Lowering
from trtparity.reference import EvaluationError

MOST_ELEMENTS = 2**17
"""Larger tensors are tried for their shapes alone, and larger constants become inputs."""


def largest_tensor(node: Node, point: Point, resizing: Resizing | None = None) -> int:
    """The most elements in any of the node's operands and results."""

    def size_at(size: Any) -> Any:
        return resizing.get(size, size) if resizing and isinstance(size, int) else number_at(size, point)

    values = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return max((math.prod(map(size_at, each.shape)) for each in values if torch.is_tensor(each)), default=0)


class Trial:
    """The network also computes the node's sizes, from the tensors whose shapes the model reads them from."""

    def __init__(self, graph: Lowering, node: Node, resizing: Resizing | None = None) -> None:
        self._constants: dict[Node, torch.Tensor] = {}
        alone, copies = Graph(), dict[Node, Node]()

        def copy(each: Node) -> Node:
            if each not in copies:
                if each is node or (is_number(each) and each.op == "call_function" and graph.converts(each)):
                    copies[each] = alone.node_copy(each, copy)
                    return copies[each]
                if each.op == "get_attr" and value_of(each).numel() <= MOST_ELEMENTS:
                    copies[each] = alone.get_attr(each.name)
                    self._constants[copies[each]] = graph.constants.value(each)
                else:
                    with alone.inserting_before(None):
                        copies[each] = alone.placeholder(each.name)
                copies[each].meta = {
                    key: each.meta[key] for key in ("val", "tensor_meta") if key in each.meta
                }
            return copies[each]

        self._node = copy(node)
        picks = [alone.node_copy(each, copy) for each in node.users if each.target is operator.getitem]
        self._results = picks or [self._node]
        alone.output(tuple(self._results))
        self._inputs = [each for each in alone.nodes if each.op == "placeholder"]
        if resizing:
            self._resize(resizing)
        gm = GraphModule({str(each.target): value for each, value in self._constants.items()}, alone)
        self._network = TrialNetwork(gm, graph.settings)

    def _resize(self, resizing: Resizing) -> None:
        def resized(value: Any) -> Any:
            if torch.is_tensor(value):
                return value.new_empty(list(map(resized, value.shape)))
            return resizing.get(value, value) if type(value) is int else value

        node = self._node
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), resized)
        for each in {node, *node.all_input_nodes, *self._results}:
            each.meta["val"] = pytree.tree_map(resized, each.meta["val"])
            each.meta.pop("tensor_meta", None)
        for each, value in self._constants.items():
            self._constants[each] = value[tuple(map(slice, value_of(each).shape))].contiguous()

    def fault_at(self, point: Point, most_elements: int = MOST_ELEMENTS) -> str | None:
        """What differs. Raises `NoSample` if nothing can be compared there."""
        node = self._node
        if not is_number(node) and mismatch_at(node, point):  # a size that the model does not take
            raise NoSample
        has_data = not is_number(node) and is_exact(node) and largest_tensor(node, point) <= most_elements
        if not has_data:
            values = {each: self._without_data(each, point) for each in self._inputs}
            return self._compared(values, [self._without_data(x, point) for x in self._results], point)
        generator = torch.Generator().manual_seed(0)
        for draw in range(draws(node, point)):
            values = {each: self._with_data(each, point, generator, draw) for each in self._inputs}
            if fault := self._compared(values, self._eager(values, point), point):
                return fault
        return None

    def _compared(self, values: dict[Node, Any], wanted: list[Any], point: Point) -> str | None:
        try:
            got = self._network.run([x.clone() if torch.is_tensor(x) else x for x in values.values()])
        except EvaluationError as error:
            if not isinstance(error.__cause__, IndexError | ValueError):  # as where a layer needs data
                raise NoSample from error
            return self._said(point, f"an invalid {error.layer_type} layer ({error.problem})", "a result")
        faults = (self._fault(*each, point) for each in zip(got, wanted, strict=True))
        return next(filter(None, faults), None)

    def _without_data(self, node: Node, point: Point) -> Any:
        if is_number(node):
            return number_at(node.meta["val"], point)
        return torch.empty(shape_at(value_of(node), point), dtype=value_of(node).dtype, device="meta")

    def _with_data(self, node: Node, point: Point, generator: torch.Generator, draw: int) -> Any:
        if is_number(node) or node not in self._node.all_input_nodes:
            return self._without_data(node, point)
        return sample(self._node, node, point, generator, draw)

    def _eager(self, values: dict[Node, Any], point: Point) -> list[Any]:
        def operand(each: Node) -> Any:
            return number_at(each.meta["val"], point) if is_number(each) else (values | self._constants)[each]

        args, kwargs = map_arg((self._node.args, self._node.kwargs), operand)
        op: Any = self._node.target
        try:
            result = op(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            raise NoSample from error
        return [result if each is self._node else result[each.args[1]] for each in self._results]

    def _fault(self, got: torch.Tensor, wanted: Any, point: Point) -> str | None:
        if not torch.is_tensor(wanted):
            if got.is_meta:
                raise NoSample
            return None if got.item() == wanted else self._said(point, got.item(), wanted)
        if got.shape != wanted.shape:
            return self._said(point, f"the shape {tuple(got.shape)}", tuple(wanted.shape))
        if wanted.is_meta or got.is_meta:
            return None
        differs = (got != wanted) & ~(got.isnan() & wanted.isnan())
        if not differs.any():
            return None
        at = tuple(differs.nonzero()[0].tolist())
        return self._said(point, f"{got[at].item()} at {list(at)}", wanted[at].item())

    def _said(self, point: Point, got: Any, wanted: Any) -> str:
        inputs = ", ".join(str(_described(each, point)) for each in self._inputs)
        return f"its converter gives {got} where PyTorch gives {wanted}, on inputs like {inputs or 'its own'}"


def _described(node: Node, point: Point) -> Any:
    value = node.meta["val"]
    return tuple(shape_at(value, point)) if torch.is_tensor(value) else number_at(value, point)
