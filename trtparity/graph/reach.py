"""Finds the state that a model or a callable can change: by attribute, closure, global or default."""

from __future__ import annotations

import functools
import gc
import os
import site
import sys
import sysconfig
import threading
import types
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

CONTAINERS = (dict, list, set, deque)
_HOLDERS = (torch.nn.Module, types.SimpleNamespace, threading.local, ChainMap, UserDict, UserList)
_WRAPPERS = (
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
    *(staticmethod, classmethod, property, frozenset),
)
_LIBRARIES = (
    *(sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
_CACHED: Any = type(functools.cache(id))
_UNSET = object()


def has_state(value: Any) -> bool:
    """Modules, and objects such as a configuration or a cache; not loggers, locks or PyTorch's graphs."""
    if isinstance(value, _HOLDERS):
        return True
    if isinstance(value, type | types.ModuleType | torch.Tensor) or not hasattr(value, "__dict__"):
        return False
    return not _is_from_python_or_torch(type(value))


def _is_from_python_or_torch(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _is_the_users(namespace: dict[str, Any]) -> bool:
    """A library's globals and classes lead to all of that library, and its caches are its own affair."""
    path = namespace.get("__file__")
    return namespace.get("__name__") == "__main__" or (
        isinstance(path, str) and not path.startswith(_LIBRARIES)
    )


def _names_in(code: types.CodeType) -> Iterator[str]:
    """With its strings, which `getattr` may take."""
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)
        elif isinstance(each, str) and each.isidentifier():
            yield each


class Variable(NamedTuple):
    """A global, a closure's cell, a slot or a class's attribute."""

    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict | type):
            return (vars(self.owner) if isinstance(self.owner, type) else self.owner).get(self.name, _UNSET)
        with suppress(AttributeError, ValueError):
            return object.__getattribute__(self.owner, self.name)
        return _UNSET

    def set(self, value: Any) -> None:
        kind: Any = type if isinstance(self.owner, type) else object
        put, remove = kind.__setattr__, kind.__delattr__
        if isinstance(self.owner, dict):
            put, remove = dict.__setitem__, dict.__delitem__
        if value is _UNSET:
            remove(self.owner, self.name)
        else:
            put(self.owner, self.name, value)


@dataclass
class Found:
    objects: list[Any] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    fixed: list[Any] = field(default_factory=list)
    """The arrays, and the tensors that something other than a list or a dict holds."""


class Reach:
    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def has(self, value: Any) -> bool:
        return id(value) in self._seen

    def beyond(self, roots: Iterable[Any]) -> Found:
        """What the roots lead to, and earlier ones did not."""
        found, waiting = Found(), list(roots)
        while waiting:
            value = waiting.pop()
            if type(value) in (str, int, float, bool, type(None)) or self.has(value):
                continue
            self._seen[id(value)] = value
            if isinstance(value, torch.Tensor | np.ndarray):
                found.fixed.append(value)
                continue
            found.objects.append(value)
            variables = list(_variables_of(value))
            found.variables += variables
            waiting += [*(each.get() for each in variables), *_held_by(value)]
        return found


def _variables_of(value: Any) -> Iterator[Variable]:
    if isinstance(value, types.FunctionType):
        yield from (Variable(cell, "cell_contents") for cell in value.__closure__ or ())
        if _is_the_users(value.__globals__):
            yield from _globals(value.__globals__, set(_names_in(value.__code__)))
    elif isinstance(value, type):
        if _is_the_users(getattr(sys.modules.get(value.__module__), "__dict__", {})):
            yield from (Variable(value, name) for name in vars(value))
    elif not _is_from_python_or_torch(type(value)):
        members = (
            each for kind in type(value).__mro__ if "__slots__" in vars(kind) for each in vars(kind).values()
        )
        yield from (Variable(value, x.__name__) for x in members if isinstance(x, types.MemberDescriptorType))


def _globals(namespace: dict[str, Any], names: set[str]) -> Iterator[Variable]:
    """With those of the user's other files that the same names lead to, as in `settings.cache`."""
    namespaces = [namespace]
    for each in namespaces:
        for name in names:
            value = each.get(name)
            if not isinstance(value, types.ModuleType):
                if name in each and not name.startswith("__"):
                    yield Variable(each, name)
            elif _is_the_users(vars(value)) and not any(vars(value) is x for x in namespaces):
                namespaces.append(vars(value))


def _held_by(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        yield from (each for each in items if not isinstance(each, torch.Tensor))  # those are swapped
    elif isinstance(value, tuple):
        yield from value
    elif isinstance(value, types.FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__, vars(value))
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, weakref.ref):
        yield value()
    elif isinstance(value, _WRAPPERS):
        yield from gc.get_referents(value)
    elif isinstance(value, type):
        yield from value.__bases__
    elif isinstance(value, _CACHED):  # the cache itself must stay as its wrapper has it
        held = gc.get_referents(value)
        yield from (x for each in held for x in (each.values() if type(each) is dict else [each]))
    if has_state(value):
        yield vars(value)
    yield type(value)
