"""Changes to other packages that undo themselves."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()
_lock = threading.RLock()
_values: dict[tuple[int, str], dict[object, Any]] = {}
"""For each replaced attribute: its original value, and then those of the contexts that are open."""


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Contexts in several threads may end in any order. The last one to end restores the original."""
    getattr(owner, name)  # raises if the attribute is gone, since nothing would read its replacement
    key, ticket = (id(owner), name), object()
    try:
        with _lock:
            # Not getattr, which would unwrap a static method.
            _values.setdefault(key, {_ABSENT: vars(owner).get(name, _ABSENT)})[ticket] = value
            setattr(owner, name, value)
        yield
    finally:
        with _lock:
            if values := _values.get(key):
                values.pop(ticket, None)
                if (latest := next(reversed(values.values()))) is not _ABSENT:
                    setattr(owner, name, latest)
                elif name in vars(owner):
                    delattr(owner, name)
                if len(values) == 1:
                    del _values[key]


@functools.lru_cache(1)
def _modules_of(package: str, imported: int) -> list[Any]:
    """`imported` counts all modules, so that the list is made anew after an import."""
    return [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]


@contextmanager
def replaced_throughout(package: str, function: Any, value: Any) -> Iterator[None]:
    """In each module of `package` that imported `function` by name, or does so meanwhile."""

    def swap(old: Any, new: Any) -> bool:
        modules = _modules_of(package, len(sys.modules))
        holders = [each for each in modules if vars(each).get(function.__name__) is old]
        for module in holders:
            setattr(module, function.__name__, new)
        return bool(holders)

    try:
        if function is not value and not swap(function, value):
            raise AttributeError(f"trtparity cannot patch {function!r}: {package} has it under another name")
        yield
    finally:
        swap(value, function)
