"""Keeps the decompositions of a compile from narrowing a dynamic size that export left free."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

from torch._prims_common import is_contiguous_for_memory_format
from torch.export import ExportedProgram

from trtparity._host.assumptions.later_questions import assuming_no_more
from trtparity._host.call.signature import read_early
from trtparity._host.patching import replaced
from trtparity.graph.sizes import shape_env_of


def patch() -> AbstractContextManager[None]:
    stock_run = ExportedProgram.run_decompositions

    @functools.wraps(stock_run)
    def run_decompositions(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        is_in_a_compile = read_early.get() is not None
        shape_env = shape_env_of(program.graph.nodes) if is_in_a_compile else None
        with assuming_no_more(shape_env, is_contiguous_for_memory_format):
            return stock_run(program, *args, **kwargs)

    return replaced(ExportedProgram, "run_decompositions", run_decompositions)
