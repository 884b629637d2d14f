"""PyTorch takes each guard for a fact, and simplifies by it. Lowering must not rest on a dropped one."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any


class _Axioms(dict[Any, Any]):
    """An op that is traced again asks again, and PyTorch would note the answer again."""

    forgotten: Collection[Any] = ()

    def update(self, found: Any) -> None:  # type: ignore[override]
        super().update({test: answer for test, answer in found.items() if test not in self.forgotten})


def forget(shape_env: Any, dropped: Collection[Any]) -> None:
    """The guards themselves stay, so the caller's program tests what it did before."""
    if not dropped:
        return
    before, shape_env.axioms = shape_env.axioms, _Axioms()
    shape_env._version_counter += 1  # ends the caches
    for each in itertools.chain(shape_env.guards, *shape_env.deferred_runtime_asserts.values()):
        if shape_env.replace(each.expr) not in dropped:
            shape_env.axioms.update(dict(shape_env.get_implications(shape_env.simplify(each.expr))))
    shape_env.axioms.forgotten = {*before, *getattr(before, "forgotten", ())} - shape_env.axioms.keys()
    shape_env._version_counter += 1
