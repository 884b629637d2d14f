"""Export traces each dynamic axis as 2 or more, with no guard. This finds where 0 or 1 is another model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from trtparity._host.assumptions.arguments import Arguments
from trtparity._host.assumptions.evidence import Evidence, Outcome
from trtparity._host.assumptions.formulas import holds
from trtparity.graph.marks import REWRITTEN, warn
from trtparity.graph.node_shapes import NodeShapes
from trtparity.graph.sizes import Point

_MOST_COMBINED = 4
"""Up to so many axes, each combination of them is tried at size 1."""
_LONG = 33

_REFUSED = (
    "the model differs from its export where {}, so that size is refused; torch.export takes a dynamic size "
    "for 2 or more, so compile size 1 on its own, or branch with torch.cond"
)

Axes = frozenset[Any]


def refusals(arguments: Arguments, evidence: Evidence, conditions: Sequence[str]) -> Iterator[str]:
    """`conditions` are those known so far. Sizes that they refuse need no second look."""
    axes = _that_may_be_one(arguments)
    outcomes: dict[Axes, Outcome] = {}
    for chosen in _combinations(axes, arguments.example):
        point = {**arguments.example, **dict.fromkeys(chosen, 1)}
        if arguments.satisfy(conditions, point):
            outcomes[chosen] = _outcome_at(point, _others(chosen, arguments, conditions), evidence)
    kept = [chosen for chosen, outcome in outcomes.items() if outcome == "agrees"]
    refused = [chosen for chosen in outcomes if chosen not in kept]

    def spelt(chosen: Axes, test: str) -> list[str]:
        return [f"{arguments.spell(axis)} {test}" for axis in axes if axis in chosen]

    for chosen in refused:
        if any(part < chosen and not any(part < each < chosen for each in kept) for part in refused):
            continue  # the condition for that part covers it
        exceptions = (" and ".join(spelt(each - chosen, "== 1")) for each in kept if chosen < each)
        yield " or ".join([*spelt(chosen, ">= 2"), *exceptions])
        if outcomes[chosen] == "differs":
            warn(evidence.gm.graph, _REFUSED.format(arguments.in_words(" and ".join(spelt(chosen, "is 1")))))
    for axis in (each for each in axes if frozenset([each]) not in refused):
        if _differs_when_empty(axis, arguments, evidence, conditions):
            yield f"{arguments.spell(axis)} >= 1"


def refusals_after_lowering(arguments: Arguments, gm: GraphModule, conditions: Sequence[str]) -> list[str]:
    """PyTorch also works out the shapes of the nodes that lowering adds for sizes of 2 and more."""
    axes, found = _that_may_be_one(arguments), list[str]()
    added = NodeShapes(gm, arguments.example, only=lambda node: REWRITTEN in node.meta)
    for chosen in _combinations(axes, arguments.example):
        point = {**arguments.example, **dict.fromkeys(chosen, 1)}
        if arguments.satisfy([*conditions, *found], point) and not added.keep_their_elements(point):
            found.append(" or ".join(f"{arguments.spell(axis)} >= 2" for axis in axes if axis in chosen))
    return found


def _that_may_be_one(arguments: Arguments) -> list[Any]:
    return [each for each in arguments.axes if arguments.range_of(each)[0] <= 1]


def _combinations(axes: Sequence[Any], example: Point) -> list[Axes]:
    """Of many axes: each alone, those of one size together, as ids and their mask must be, and all."""
    if len(axes) <= _MOST_COMBINED:
        chosen = [each for count in range(len(axes)) for each in itertools.combinations(axes, count + 1)]
    else:
        alike = (tuple(other for other in axes if example[other] == example[each]) for each in axes)
        chosen = [*((each,) for each in axes), *alike, tuple(axes)]
    return list(dict.fromkeys(map(frozenset, chosen)))


def _others(chosen: Axes, arguments: Arguments, conditions: Sequence[str]) -> list[Point]:
    """With the other axes short and long, since the model's path for size 1 may depend on those."""
    short, long = dict.fromkeys(chosen, 1), dict.fromkeys(chosen, 1)
    for symbol in arguments.example.keys() - chosen:
        low, high = arguments.range_of(symbol)
        short[symbol] = min(max(low, 2), high)
        long[symbol] = min(high, max(2 * arguments.example[symbol] + 1, _LONG))
    usual = {**arguments.example, **dict.fromkeys(chosen, 1)}
    return [each for each in (short, long) if each != usual and arguments.satisfy(conditions, each)]


def _outcome_at(point: Point, others: list[Point], evidence: Evidence) -> Outcome:
    """The model runs only if one of its ops or its comparisons may go another way there."""
    model = evidence.model
    if not evidence.keeps_shapes(point):
        return evidence.compare(point) if evidence.can_run(point) else "fails"
    if model.lend and not all(holds(each, point) for each in evidence.small_answers):
        outcome = evidence.compare(point)
        is_other = (evidence.compare(each, thoroughly=False) == "differs" for each in others)
        is_hidden = outcome == "agrees" and (any(is_other) or evidence.differs_on_sought_values(point))
        return "differs" if is_hidden else outcome
    if evidence.writes_to_what_may_be_a_view or (model.lend and model.has_dynamo_parts):
        outcome = evidence.compare(point)
        return "agrees" if outcome == "unknown" else outcome
    return "agrees"


def _differs_when_empty(
    axis: Any, arguments: Arguments, evidence: Evidence, conditions: Sequence[str]
) -> bool:
    empty, single = ({**arguments.example, axis: size} for size in (0, 1))
    return (
        evidence.model.lend is not None
        and arguments.satisfy(conditions, empty)
        and any(holds(each, single) and not holds(each, empty) for each in evidence.small_answers)
        and evidence.compare(empty) != "agrees"
    )
