"""Keeps the decompositions of a compile from fixing a dynamic size that export left free."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

from torch.export import ExportedProgram

from trtparity._host.assumptions.size_one import keeping_formulas_dynamic
from trtparity._host.call.signature import read_early
from trtparity._host.patching import replaced
from trtparity.graph.sizes import shape_env_of


def patch() -> AbstractContextManager[None]:
    stock_run = ExportedProgram.run_decompositions

    @functools.wraps(stock_run)
    def run_decompositions(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        is_in_a_compile = read_early.get() is not None
        with keeping_formulas_dynamic(shape_env_of(program.graph.nodes) if is_in_a_compile else None):
            return stock_run(program, *args, **kwargs)

    return replaced(ExportedProgram, "run_decompositions", run_decompositions)
