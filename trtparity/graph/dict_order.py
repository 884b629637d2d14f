"""Finds whether a model depends on the order of a dict that it is given. Export keeps the example's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree


def depends_on_dict_order(
    model: torch.nn.Module, program: ExportedProgram, export: Callable[[], ExportedProgram]
) -> bool:
    """If it gets a dict of several values, also as `**kwargs`, it is exported again with each reversed."""
    args, kwargs = program.example_inputs
    declared = inspect.signature(model.forward).parameters
    undeclared = {name: each for name, each in kwargs.items() if name not in declared}
    given = pytree.tree_leaves((args, [*kwargs.values()], undeclared), is_leaf=_has_an_order)
    if not any(map(_has_an_order, given)):
        return False

    def reverse(_: Any, args: Any, kwargs: Any) -> Any:
        return _reversed((args, kwargs))

    with suppress(Exception), model.register_forward_pre_hook(reverse, prepend=True, with_kwargs=True):
        numbers: dict[str, int] = {}
        return _computed_by(program, numbers) != _computed_by(export(), numbers)
    return True


def _is_a_dict(value: Any) -> bool:
    """FX takes its subclasses only in the example's order."""
    return type(value) is dict


def _has_an_order(value: Any) -> bool:
    return _is_a_dict(value) and len(value) > 1 and any(map(torch.is_tensor, pytree.tree_leaves(value)))


def _reversed(nested: Any) -> Any:
    def reverse(value: dict[Any, Any]) -> dict[Any, Any]:
        return {name: _reversed(each) for name, each in reversed(value.items())}

    return pytree.tree_map_only(_is_a_dict, reverse, nested, is_leaf=_is_a_dict)


def _computed_by(program: ExportedProgram, numbers: dict[str, int]) -> tuple[set[int], dict[str, str]]:
    """A number for each expression, whatever their order, and the one that each result is."""
    own: dict[Node, int] = {}

    def spelt(value: Any) -> str:
        return repr(map_arg(value, lambda node: f"#{own[node]}"))

    *nodes, output = program.graph.nodes
    for node in nodes:
        own[node] = numbers.setdefault(f"{node.target} {spelt((node.args, node.kwargs))}", len(numbers))
    results = program.call_spec.out_spec.unflatten(map(spelt, output.args[0]))
    return set(own.values()), {pytree.keystr(path): x for path, x in pytree.tree_leaves_with_path(results)}
