"""The parameters of the `forward` that a program was exported from. Export keeps only those it was given."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram

from trtparity.graph.marks import PARAMETERS

NO_LITERAL = "..."
"""Stands for a default that source code cannot spell, such as a function."""
_LITERALS = (type(None), bool, int, float, str, torch.dtype)
_KEEP_THE_CALL = ("torch", "transformers", "diffusers", "accelerate")
"""The packages whose wrappers of a `forward` hand its arguments on as they mean."""

POSITIONAL_ONLY, EITHER, KEYWORD_ONLY = "positional", "either", "keyword"
IN_ORDER = "in order"
"""A keyword that goes into the `**kwargs` of a model that depends on their order."""


class Parameter(NamedTuple):
    name: str
    default: str | None = None
    """As source code."""
    kind: str = EITHER


Declared = tuple[Parameter, ...] | None
"""None where a hook or a wrapper sees the arguments first, and may tell a keyword from a position."""


def parameters_of(model: torch.nn.Module) -> Declared:
    """Without `*args` and `**kwargs`."""
    hooks = [*model._forward_pre_hooks.values(), *model._forward_hooks.values()]
    return _declared_by(model.forward) if all(map(_keeps_the_call, hooks)) else None


def _declared_by(forward: Any) -> Declared:
    wrapper = forward
    while hasattr(wrapper, "__wrapped__"):
        if not _keeps_the_call(wrapper):
            return None
        wrapper = wrapper.__wrapped__
    return tuple(
        Parameter(each.name, _default_of(each), KEYWORD_ONLY if each.kind is each.KEYWORD_ONLY else EITHER)
        for each in inspect.signature(forward).parameters.values()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )


def _keeps_the_call(wrapper: Any) -> bool:
    """It goes by the globals, since `functools.wraps` copies the module's name."""
    own = getattr(getattr(wrapper, "func", wrapper), "__globals__", {})
    return own.get("__name__", "").partition(".")[0] in (*_KEEP_THE_CALL, "trtparity")


def _default_of(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    return repr(parameter.default) if _is_literal(parameter.default) else NO_LITERAL


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(map(_is_literal, value.items() if isinstance(value, dict) else value))
    return type(value) in _LITERALS


def declared_parameters(program: ExportedProgram) -> set[Declared]:
    """What they may be. The user's own export names only the model's class, and classes may share a name."""
    if PARAMETERS in program.graph_module.meta:
        return {program.graph_module.meta[PARAMETERS]}
    stacks = (node.meta.get("nn_module_stack", {}).values() for node in program.graph.nodes)
    name = next((kind for stack in stacks for path, kind in stack if not path), None)
    kinds = {
        each for each in _subclasses(torch.nn.Module) if f"{each.__module__}.{each.__qualname__}" == name
    }
    # An instance may have hooks, or a `forward` of its own.
    models = [each for each in gc.get_referrers(*kinds) if type(each) in kinds and "_modules" in vars(each)]
    unused = (each.forward for each in kinds - set(map(type, models)) if inspect.isfunction(each.forward))
    return {*map(parameters_of, models), *(_declared_by(each.__get__(object())) for each in unused)}


def _subclasses(base: type) -> Iterator[Any]:
    children: list[type] = type.__subclasses__(base)
    for each in children:
        yield each
        yield from _subclasses(each)
