"""Lends a model to a call that may change it, and then puts it back as it was."""

from __future__ import annotations

import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

_CONTAINERS = (dict, list, set, deque)


def has_state(value: Any) -> bool:
    """Modules, and objects such as a configuration or a cache; not loggers, locks or PyTorch's graphs."""
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return True
    if isinstance(value, type | types.ModuleType | torch.Tensor) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names


def _reachable(roots: Iterable[Any]) -> list[Any]:
    found, waiting = {}, list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) in found or isinstance(value, torch.Tensor):
            continue
        if isinstance(value, (*_CONTAINERS, tuple)):
            found[id(value)] = value
            waiting += value.values() if isinstance(value, dict) else value
        elif has_state(value):
            found[id(value)] = value
            waiting.append(vars(value))
    return list(found.values())


def _contents(container: Any) -> list[Any]:
    """Flat, so that two of them compare item by item."""
    return (
        [each for item in container.items() for each in item] if isinstance(container, dict) else [*container]
    )


def _fill(container: Any, contents: list[Any]) -> None:
    """In place, since the handle of a hook refers to its very dict."""
    present = _contents(container)
    if len(present) == len(contents) and all(a is b for a, b in zip(present, contents, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


@contextmanager
def _undoing_writes(values: Iterable[Any]) -> Iterator[None]:
    """For what cannot be swapped for a copy: a function's own tensors, and arrays."""
    values = list(values)
    arrays = [(each, each.copy()) for each in values if type(each) is np.ndarray and each.flags.writeable]
    plain = (each for each in values if type(each) in (torch.Tensor, Parameter) and not each.is_inference())
    tensors = [(each, each._version, each.detach().clone()) for each in plain]
    try:
        yield
    finally:
        for array, saved in arrays:
            np.copyto(array, saved)
        for tensor, version, before in tensors:
            if tensor._version != version:
                tensor.detach().copy_(before)


@contextmanager
def borrowed(roots: Sequence[Any], *, tracing: bool = False) -> Iterator[None]:
    """Gives the modules copies of their tensors. A trace writes to no parameter, so it shares those."""
    stand_ins: dict[int, Any] = {}

    def stand_in(value: Any) -> Any:
        if id(value) in stand_ins:
            return stand_ins[id(value)]
        twin: Any
        if isinstance(value, torch.Tensor) and is_lazy(value):
            lazy: Any = type(value)
            twin = lazy(value.requires_grad, dtype=value.dtype)
        elif type(value) is Parameter:
            twin = Parameter(value.detach() if tracing else value.detach().clone(), value.requires_grad)
            vars(twin).update(vars(value))
        elif type(value) is torch.Tensor:
            twin = value.detach().clone()
            vars(twin).update(vars(value))
        else:  # a quantization library's own kind of tensor may not survive a copy
            return value
        return stand_ins.setdefault(id(value), twin)

    everything = _reachable(roots)
    containers = [(each, _contents(each)) for each in everything if isinstance(each, _CONTAINERS)]
    classes = [(each, type(each)) for each in everything if isinstance(each, torch.nn.Module)]
    try:
        for container, contents in containers:
            if isinstance(container, dict):
                for key, value in zip(contents[::2], contents[1::2], strict=True):
                    if (twin := stand_in(value)) is not value:
                        container[key] = twin
            elif not isinstance(container, set):
                _fill(container, [stand_in(each) for each in contents])
        arrays = (each for _, contents in containers for each in contents if isinstance(each, np.ndarray))
        with _undoing_writes([*roots, *arrays]):
            yield
    finally:
        for container, contents in containers:
            _fill(container, contents)
        for module, kind in classes:
            object.__setattr__(module, "__class__", kind)


@contextmanager
def keeping_dynamic_sizes(program: ExportedProgram) -> Iterator[None]:
    """Copies of a program share what is known of its sizes, where a decomposition may freeze one."""
    modes = {getattr(node.meta.get("val"), "fake_mode", None) for node in program.graph.nodes}
    known = [vars(mode.shape_env) for mode in modes if mode and mode.shape_env]
    containers = [
        (each, _contents(each)) for facts in known for each in facts.values() if isinstance(each, _CONTAINERS)
    ]
    try:
        yield
    finally:
        for container, contents in containers:
            _fill(container, contents)
        for facts in known:  # its caches are keyed by these counters
            facts.update({name: facts[name] + 1 for name in facts if name.endswith("_version_counter")})
