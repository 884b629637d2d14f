"""Finds whether a model depends on the order of a dict that it is given. Export keeps the example's."""

from __future__ import annotations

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
    """If an argument holds a dict of several tensors, the model is exported again with each dict reversed."""
    args, kwargs = program.example_inputs
    if not any(map(_has_an_order, pytree.tree_leaves((args, [*kwargs.values()]), is_leaf=_has_an_order))):
        return False

    def reverse(_: Any, args: Any, kwargs: Any) -> Any:
        return _reversed(args), {name: _reversed(each) for name, each in kwargs.items()}

    with suppress(Exception), model.register_forward_pre_hook(reverse, prepend=True, with_kwargs=True):
        numbers: dict[str, int] = {}
        return _computed_by(program, numbers) != _computed_by(export(), numbers)
    return True


def _has_an_order(value: Any) -> bool:
    return type(value) is dict and sum(map(torch.is_tensor, pytree.tree_leaves(value))) > 1


def _reversed(value: Any) -> Any:
    if type(value) is dict:
        return {name: _reversed(each) for name, each in reversed(value.items())}
    return type(value)(map(_reversed, value)) if type(value) in (tuple, list) else value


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
