"""Leaving layers out by name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch.export import ExportedProgram

from trtparity.ptq.node_queries import (
    module_paths,
)


class Exclusions:
    """Names as in `named_modules()`, or shell patterns. A name covers all that is inside it."""

    def __init__(self, patterns: str | Iterable[str]) -> None:
        self.patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        for pattern in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(
                    f"exclude holds a {type(pattern).__name__}; pass names from model.named_modules()"
                )
        # Plain names are looked up, so that a long list of them is not slow.
        self._wildcards = [pattern for pattern in self.patterns if re.search(r"[*?[]", pattern)]
        self._names = set(self.patterns).difference(self._wildcards)

    def cover(self, paths: Iterable[str]) -> bool:
        return any(
            name in self._names or any(fnmatchcase(name, pattern) for pattern in self._wildcards)
            for name in _with_parents(paths)
        )

    def check(self, program: ExportedProgram) -> None:
        """A misspelt name must not leave its layer quantized in silence."""
        called = (path for node in program.graph.nodes for path in module_paths(node))
        declared = (entry.fqn for entry in program.module_call_graph if entry.fqn)
        known = set(_with_parents([*called, *declared, *program.state_dict]))
        for pattern in self.patterns:
            candidates = known & {pattern} if pattern in self._names else known
            if not any(fnmatchcase(name, pattern) for name in candidates):
                near = ", ".join(map(repr, difflib.get_close_matches(pattern, known, cutoff=0)))
                raise ValueError(
                    f"exclude names {pattern!r}, which matches nothing in the model; "
                    f"use a name from model.named_modules(). The nearest are: {near}"
                )


def _with_parents(paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        while path:
            yield path
            path = path.rpartition(".")[0]
