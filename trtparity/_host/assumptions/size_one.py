"""Keeps a size such as `n // 4` dynamic where it is 1 at the example alone.

Broadcasting asks whether a size is 1. PyTorch answers from the example, and then takes that size for static.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from trtparity._host.patching import replaced


def keeping_formulas_dynamic(shape_env: Any) -> AbstractContextManager[None]:
    """Such a size is not 1, as for a symbol, unless its range or a guard of the model's export says so."""
    if shape_env is None:
        return nullcontext()
    stock_evaluate, guards = shape_env.evaluate_sym_node, (each.expr for each in shape_env.guards)
    assumed_one = [each.free_symbols for each in guards if each.is_Equality and _compares_with_one(each)]

    def evaluate(question: Any, *args: Any, **kwargs: Any) -> Any:
        test = question.expr
        is_open = _compares_with_one(test) and shape_env._maybe_evaluate_static(test) is None
        if is_open and test.free_symbols not in assumed_one:
            return sympy.false if test.is_Equality else sympy.true
        return stock_evaluate(question, *args, **kwargs)

    return replaced(shape_env, "evaluate_sym_node", evaluate)


def _compares_with_one(test: Any) -> bool:
    is_on_one = isinstance(test, sympy.Eq | sympy.Ne) and test.rhs == 1
    return is_on_one and not test.lhs.is_Symbol and not free_unbacked_symbols(test)
