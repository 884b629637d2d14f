"""Keeps a compile from assuming more of the sizes than export did. PyTorch would answer from the example.

Broadcasting asks whether a size is 1, which a formula such as `n // 4` may be at the example alone.
A test of strides asks whether a tensor has two elements, and its answer would narrow a size's range.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trtparity._host.patching import replaced


def assuming_no_more(shape_env: Any, *stride_tests: Callable[..., Any]) -> AbstractContextManager[None]:
    """A formula is not 1, unless its range or export says so. What `stride_tests` ask leaves no guard."""
    if shape_env is None:
        return nullcontext()
    stock_evaluate, guards = shape_env.evaluate_sym_node, (each.expr for each in shape_env.guards)
    assumed_one = [each.free_symbols for each in guards if each.is_Equality and _compares_with_one(each)]
    codes = {id(each.__code__) for each in stride_tests}  # a code object is slow to hash

    def evaluate(question: Any, *args: Any, **kwargs: Any) -> Any:
        test = question.expr
        may_be_one = _compares_with_one(test) and shape_env._maybe_evaluate_static(test) is None
        if may_be_one and test.free_symbols not in assumed_one:
            return sympy.false if test.is_Equality else sympy.true
        with shape_env.suppress_guards() if _is_called_by(codes) else nullcontext():
            return stock_evaluate(question, *args, **kwargs)

    return replaced(shape_env, "evaluate_sym_node", evaluate)


def _is_called_by(codes: Container[int]) -> bool:
    frame: Any = sys._getframe()
    while frame is not None and id(frame.f_code) not in codes:
        frame = frame.f_back
    return frame is not None


def _compares_with_one(test: Any) -> bool:
    is_on_one = isinstance(test, sympy.Eq | sympy.Ne) and test.rhs == 1
    return is_on_one and not test.lhs.is_Symbol and not free_unbacked_symbols(test)
