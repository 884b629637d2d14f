"""The conditions on the sizes and the integer arguments under which a graph is its model."""

from __future__ import annotations

from collections.abc import Callable

from torch.export import ExportedProgram
from torch.fx import GraphModule

from trtparity._host.assumptions import small_sizes
from trtparity._host.assumptions.arguments import Arguments
from trtparity._host.assumptions.evidence import Evidence
from trtparity._host.assumptions.guards import Guards
from trtparity.graph.sizes import shape_env_of


def condition_finder(program: ExportedProgram) -> Callable[[GraphModule], list[str]]:
    """Call this before the decompositions, which add guards, and its result on the decomposed graph."""
    shape_env = shape_env_of(program.graph.nodes)
    guard_count = len(shape_env.guards) if shape_env else 0

    def find(decomposed: GraphModule) -> list[str]:
        if shape_env is None:
            return []
        arguments = Arguments(program)
        evidence = Evidence(program, decomposed, arguments)
        if evidence.shows_hidden_state():
            raise ValueError(
                f"the model changes {', '.join(dict.fromkeys(evidence.model.changes.names)):.80} when it is "
                "called, and its results depend on that, which torch.export cannot record; keep such state "
                "in a buffer that holds a tensor from the start, or pass it as an input"
            )
        if not arguments.sizes:
            return []
        conditions = [*arguments.relations, *Guards(program, arguments, evidence).conditions(guard_count)]
        conditions += small_sizes.refusals(arguments, evidence, tuple(conditions))
        spelt = {axis: f"{arguments.spell(axis)} >= 2" for axis in arguments.axes}
        evidence.model.at_least_two = {axis for axis, condition in spelt.items() if condition in conditions}
        return list(dict.fromkeys(conditions))

    return find
