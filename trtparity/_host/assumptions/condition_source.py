"""A condition is Python source over the flat arguments, such as `args[0].shape[1] % 4 == 0`."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

_ARGUMENT = re.compile(r"args\[(\d+)\]")
_SIZE = re.compile(r"args\[\d+\](\.shape\[\d+\])?")


@functools.cache
def _compiled(conditions: tuple[str, ...]) -> Any:
    """The function reads each size once, since a read takes longer than all the arithmetic."""
    names: dict[str, str] = {}
    test = " and ".join(f"({each})" for each in conditions) or "True"
    test = _SIZE.sub(lambda size: names.setdefault(size[0], f"size{len(names)}"), test)
    source = f"lambda args: (lambda {', '.join(names.values())}: {test})({', '.join(names)})"
    return eval(source, {**SYMPY_INTERP, "math": math, "torch": torch})


def _hold(conditions: tuple[str, ...], args: Sequence[Any]) -> bool:
    try:
        return bool(_compiled(conditions)(args))
    except ZeroDivisionError:
        return False


def arguments_in(condition: str) -> list[int]:
    return [int(each[1]) for each in _ARGUMENT.finditer(condition)]


def in_words(condition: str, names: Sequence[str] | Mapping[int, str]) -> str:
    return _ARGUMENT.sub(lambda each: names[int(each[1])], condition)


def first_failure(conditions: tuple[str, ...], args: Sequence[Any]) -> str | None:
    if _hold(conditions, args):
        return None
    return next(each for each in conditions if not _hold((each,), args))
