"""Evaluates comparisons of size symbols, far faster than SymPy does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from trtparity.graph.sizes import Point


@functools.lru_cache(1024)
def as_function(test: Any) -> tuple[list[Any], Callable[..., Any]]:
    """Its symbols, and the test as a function of their values. It is false where it would divide by 0."""
    symbols = sorted(test.free_symbols, key=str)
    source = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(test)}"
    evaluate = eval(source, {**SYMPY_INTERP, "math": math, "torch": torch})

    def function(*sizes: int) -> Any:
        try:
            return evaluate(*sizes)
        except ZeroDivisionError:
            return False

    return symbols, function


def value_at(formula: Any, point: Point) -> Any:
    symbols, function = as_function(formula)
    return function(*map(point.__getitem__, symbols))


def holds(test: Any, point: Point) -> bool:
    return bool(value_at(test, point))
