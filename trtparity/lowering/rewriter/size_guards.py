"""Keeps a repair from assuming anything about a dynamic size.

PyTorch would answer a comparison from the example, and narrow the size's range for the whole model.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import sympy
from torch.utils._sympy.value_ranges import bound_sympy

from trtparity._host.patching import replaced
from trtparity.graph.sizes import called_range
from trtparity.registry import Refusal


class SizeGuard:
    def __init__(self, shape_env: Any) -> None:
        self._shape_env, self._is_lifted = shape_env, False

    def watching(self) -> AbstractContextManager[None]:
        """Comparing a dynamic size raises `Refusal`, unless its whole range gives one answer."""
        if self._shape_env is None:
            return nullcontext()
        stock_evaluate = self._shape_env.evaluate_sym_node

        def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
            if self._is_lifted or node.expr.is_number:
                return stock_evaluate(node, *args, **kwargs)
            if node.pytype is not bool:
                raise ValueError(
                    "it fixes a dynamic size to the example's value; use x.shape, not len() or int()"
                )
            if (answer := self._answer(node.expr)) is None:
                raise Refusal("its repair branches on a dynamic size; make that axis static")
            return answer

        return replaced(self._shape_env, "evaluate_sym_node", evaluate)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For PyTorch's own shape rules, which the model's ops followed too."""
        before, self._is_lifted = self._is_lifted, True
        try:
            yield
        finally:
            self._is_lifted = before

    def _answer(self, comparison: sympy.Basic) -> Any:
        ranges = {size: called_range(self._shape_env.var_to_range[size]) for size in comparison.free_symbols}
        answers = bound_sympy(comparison, ranges)
        return answers.lower if answers.is_singleton() else None
