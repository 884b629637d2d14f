"""Export gives each node a formula for its shape. This finds the sizes at which the op has another shape."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from trtparity.graph.bodies import COND
from trtparity.graph.sizes import Point, formula, number_at

_META = torch.device("meta")


def operand_values(node: Node) -> Any:
    return map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, *map(formula, value.shape), *map(formula, value.stride())
    return formula(value)


def form_of(node: Node) -> Any:
    """Equal for nodes of one op whose arguments have the same values, or the same dtypes and formulas."""
    leaves, nesting = pytree.tree_flatten((operand_values(node), node.meta.get("val")))
    is_constant = (each.op == "get_attr" for each in node.all_input_nodes)
    return node.target, nesting.num_nodes, *is_constant, *((type(each), _form(each)) for each in leaves)


def distinct_nodes(gm: GraphModule, only: Callable[[Node], bool] | None = None) -> list[Node]:
    """One of each form. A deep model repeats a few dozen."""
    ops = (node for node in filter(only, gm.graph.nodes) if isinstance(node.target, torch._ops.OpOverload))
    return list({form_of(node): node for node in ops}.values())


class Mismatch(NamedTuple):
    node: Node
    keeps_elements: bool
    """The op only has more or fewer axes of size 1 than its formula, as `squeeze` may."""


class NodeShapes:
    def __init__(self, gm: GraphModule, example: Point, only: Callable[[Node], bool] | None = None) -> None:
        self._example, self._nodes = example, distinct_nodes(gm, only)
        self._bodies = {
            node: NodeShapes(body, example, only)
            for node in gm.graph.find_nodes(op="get_attr")
            if isinstance(body := operator.attrgetter(node.target)(gm), GraphModule)
        }

    def mismatches(self, point: Point) -> Iterator[Mismatch]:
        """An op that cannot be tried at the example's sizes either says nothing."""
        for node in self._nodes:
            if (found := mismatch_at(node, point)) and not mismatch_at(node, self._example):
                yield found
        for holder, body in self._bodies.items():
            if _may_run(holder, point):
                yield from (Mismatch(each.node, False) for each in body.mismatches(point))

    def keep_their_elements(self, point: Point) -> bool:
        return all(each.keeps_elements for each in self.mismatches(point))


def _may_run(holder: Node, point: Point) -> bool:
    """A `cond` on a size may be there to keep that size from its other branch."""
    for user in holder.users:
        predicate = operand_values(user)[0][0] if user.target is COND else None
        if not isinstance(predicate, torch.SymBool) or not formula(predicate).free_symbols <= point.keys():
            return True
        if user.args[1 if number_at(predicate, point) else 2] is holder:
            return True
    return False


def mismatch_at(node: Any, point: Point, resizing: Mapping[int, int] | None = None) -> Mismatch | None:
    """`resizing` replaces static sizes, in the shapes and in the arguments."""

    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(list(map(on_meta, value.shape)), dtype=value.dtype, device=_META)
        if resizing and type(value) is int:
            return resizing.get(value, value)
        return _META if isinstance(value, torch.device) else number_at(value, point)

    try:
        with unset_fake_temporarily():
            args, kwargs = map_aggregate(operand_values(node), on_meta)
            results = _tensors(node.target(*args, **kwargs))
            exported = map(on_meta, _tensors(node.meta.get("val")))
            pairs = [(a.shape, b.shape) for a, b in zip(results, exported, strict=True) if a.shape != b.shape]
    except Exception:
        return Mismatch(node, False)
    return Mismatch(node, all(a.numel() == b.numel() for a, b in pairs)) if pairs else None


def _tensors(values: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]
