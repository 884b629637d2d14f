"""Any callable as a module, which is what `torch.export` takes."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
import torch
from torch.utils import _pytree as pytree

from trtparity.graph.reach import has_state

_STATE = (torch.nn.Module, torch.Tensor, np.ndarray)


def _named_forward(function: types.FunctionType) -> Callable[..., Any]:
    """Export records source lines only in frames called "forward"."""
    code = function.__code__.replace(co_name="forward")
    twin = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
    return twin


def _with_parameters(function: Callable[..., Any], names: Iterable[str]) -> Callable[..., Any]:
    """For a callable such as torch.sin, which has neither code nor a signature for export to read."""
    forward: Any = lambda *args, **kwargs: function(*args, **kwargs)  # noqa: E731
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    forward.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return cast("Callable[..., Any]", forward)


class Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], positional: int, keywords: Iterable[str]) -> None:
        super().__init__()
        self._unnamed = 0
        call = function.__call__  # type: ignore[operator]
        inner = function.func if isinstance(function, functools.partial) else function
        if inspect.ismethod(call) and not inspect.getfullargspec(call).varargs:
            self.forward = call
        elif inspect.isfunction(function):
            self.forward = _named_forward(function)
        elif inspect.isfunction(inner) or inspect.ismethod(inner):
            self.forward = function  # export then sees the function's own signature
        else:
            names = [*(f"args_{index}" for index in range(positional)), *keywords]
            self.forward, self._unnamed = _with_parameters(function, names), positional

    def per_argument(self, dynamic_shapes: Any) -> Any:
        """Where the arguments have no names, their shapes may also come as one tuple, as for `*args`."""
        match dynamic_shapes:
            case [tuple(shapes)] | {"args": tuple(shapes)} if 0 < self._unnamed == len(shapes):
                if all(isinstance(each, dict | tuple | list | None) for each in shapes):
                    return shapes
        return dynamic_shapes


def state_behind(function: Any) -> list[Any]:
    """The modules and arrays that a function refers to, also through an object such as a pipeline."""
    candidates = [function, getattr(function, "__self__", None)]
    if isinstance(function, functools.partial):
        candidates += [*state_behind(function.func), *function.args, *function.keywords.values()]
    elif inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        candidates += [*names.nonlocals.values(), *names.globals.values()]
    leaves = pytree.tree_leaves(candidates)
    holders = [each for each in leaves if has_state(each) and not isinstance(each, _STATE)]
    leaves += pytree.tree_leaves([list(vars(each).values()) for each in holders])
    return list({id(each): each for each in leaves if isinstance(each, _STATE)}.values())
