"""The parameters of the `forward` that a program was exported from. Export keeps only those it was given."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trtparity.graph.marks import PARAMETERS

NO_LITERAL = "..."
"""Stands for a default that source code cannot spell, such as a function."""
_LITERALS = (type(None), bool, int, float, str)


class Parameter(NamedTuple):
    name: str
    default: str | None = None
    """As source code."""
    is_keyword_only: bool = False


def parameters_of(forward: Callable[..., Any]) -> tuple[Parameter, ...]:
    """Without `*args` and `**kwargs`."""
    return tuple(
        Parameter(each.name, _default_of(each), each.kind is each.KEYWORD_ONLY)
        for each in inspect.signature(forward).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )


def _default_of(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    leaves = pytree.tree_leaves(parameter.default, is_leaf=lambda each: type(each) not in (tuple, list))
    is_literal = all(type(each) in _LITERALS or repr(each) == "{}" for each in leaves)
    return repr(parameter.default) if is_literal else NO_LITERAL


def declared_parameters(program: ExportedProgram) -> set[tuple[Parameter, ...]]:
    """What they may be. The user's own export names only the model's class, and classes may share a name."""
    if PARAMETERS in program.graph_module.meta:
        return {program.graph_module.meta[PARAMETERS]}
    stacks = (node.meta.get("nn_module_stack", {}).values() for node in program.graph.nodes)
    name = next((kind for stack in stacks for path, kind in stack if not path), None)
    named = (
        each for each in _subclasses(torch.nn.Module) if f"{each.__module__}.{each.__qualname__}" == name
    )
    return {parameters_of(each.forward.__get__(each)) for each in named if inspect.isfunction(each.forward)}


def _subclasses(base: type) -> Iterator[Any]:
    for each in type.__subclasses__(base):
        yield each
        yield from _subclasses(each)
