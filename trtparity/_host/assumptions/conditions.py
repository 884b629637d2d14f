"""The conditions on the sizes and the integer arguments under which a graph is its model."""

from __future__ import annotations

import functools
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from trtparity._host.assumptions import small_sizes
from trtparity._host.assumptions.arguments import Arguments
from trtparity._host.assumptions.evidence import Evidence
from trtparity._host.assumptions.guards import Guards
from trtparity._host.assumptions.model import model_of
from trtparity.graph.sizes import Point, shape_env_of


class ConditionFinder:
    """Make it before the decompositions, which add guards."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program, self._shape_env = program, shape_env_of(program.graph.nodes)
        self._guard_count = len(self._shape_env.guards) if self._shape_env else 0

    def __deepcopy__(self, _: Any) -> ConditionFinder:
        """A copy of a graph's `meta` must not copy the weights."""
        return self

    @functools.cached_property
    def _arguments(self) -> Arguments:
        return Arguments(self._program)

    def of_export(self, decomposed: GraphModule) -> list[str]:
        if self._shape_env is None:
            return []
        arguments = self._arguments
        evidence = Evidence(self._program, decomposed, arguments)
        if evidence.shows_hidden_state():
            raise ValueError(
                f"the model changes {', '.join(dict.fromkeys(evidence.model.changes.names)):.80} when it is "
                "called, and its results depend on that, which torch.export cannot record; keep such state "
                "in a buffer that holds a tensor from the start, or pass it as an input"
            )
        if not arguments.sizes:
            return []
        guards = Guards(self._program, arguments, evidence).conditions(self._guard_count)
        conditions = [*arguments.relations, *guards]
        conditions += small_sizes.refusals(arguments, evidence, tuple(conditions))
        return self._noted(conditions)

    def with_those_of_lowering(self, lowered: GraphModule, conditions: list[str]) -> list[str]:
        if self._shape_env is None or not self._arguments.sizes:
            return conditions
        more = small_sizes.refusals_after_lowering(self._arguments, lowered, conditions)
        return self._noted([*conditions, *more])

    def hold_at(self, conditions: list[str], point: Point) -> bool:
        return not conditions or self._arguments.satisfy(conditions, {**self._arguments.example, **point})

    def _noted(self, conditions: list[str]) -> list[str]:
        spelt = {axis: f"{self._arguments.spell(axis)} >= 2" for axis in self._arguments.axes}
        model_of(self._shape_env).at_least_two = {axis for axis in spelt if spelt[axis] in conditions}
        return list(dict.fromkeys(conditions))
