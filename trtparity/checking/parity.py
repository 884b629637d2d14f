"""Decides whether the compiled model matches eager on one set of inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from trtparity.checking.compare import compare_output, distance, widened
from trtparity.checking.compiled import Compiled
from trtparity.checking.segments import Stretches, all_nodes, stretch_ends
from trtparity.checking.sizes import shapes_of
from trtparity.checking.spread import MOST_SPREADS, spreads
from trtparity.graph.marks import EQUALS
from trtparity.graph.views import VIEWS
from trtparity.quant import HALVES, QUANTIZE, ROUND_TO_BLOCKS
from trtparity.report import Difference, Run

Call = tuple[list[Any], list[Any]]
"""The flat outputs, and the inputs as the call left them."""


@dataclass
class Parity:
    run: Run
    differences: list[Difference] = field(default_factory=list)
    first_divergence: Node | None = None
    export_differs: bool = False
    """The graph that reached the converters already computes something else than the model."""


def judge(
    compiled: Compiled, inputs: Sequence[Any], got: Call, wanted: Call, floor: torch.dtype | None = None
) -> Parity:
    """`floor` is a precision that the runner computes in at best, whatever the model's types say."""
    errors = [distance(mine, eager) for mine, eager in zip(got[0], wanted[0], strict=False)]
    parity = Parity(Run(shapes_of(inputs), max(errors, default=0.0)))
    end_to_end = _differences(compiled, got[0], wanted[0], floor)
    missed, noise, stretches = list(end_to_end.values()), {}, None

    if ends := stretch_ends(compiled.lowered):
        stretches = Stretches(compiled, inputs, ends)
        noise = _noise_before_sensitive_nodes(compiled, stretches)
        missed = _differences_of(compiled, stretches)
    if missed:
        stretches = Stretches(compiled, inputs, all_nodes(compiled.lowered), node_by_node=True)
        if stretches.difference:
            parity.first_divergence, missed = stretches.node, [stretches.difference, *end_to_end.values()]
        elif not _differences_of(compiled, stretches):
            missed = []  # every node is right, and rounding may add up beyond any fixed tolerance
    if not missed and end_to_end and stretches is not None:
        own = spreads(compiled.source, inputs, stretches.exported, _rounding_nodes(compiled) | noise)
        parity.run = replace(parity.run, spread=max(own))
        for index, difference in end_to_end.items():
            if not difference.total or not (
                stretches.unconstrained or _finite_alike(got[0][index], wanted[0][index])
            ):
                missed.append(difference)
            elif errors[index] > MOST_SPREADS * own[index] and not stretches.unconstrained:
                rule = f"error {errors[index]:.2g} is over {MOST_SPREADS:g} x eager's spread {own[index]:.2g}"
                missed.append(replace(difference, rule=rule))
    if missed and stretches is not None and not stretches.difference:
        parity.export_differs = bool(_differences(compiled, stretches.exported, wanted[0]))

    for index, (given, mine, eager) in enumerate(zip(inputs, got[1], wanted[1], strict=True)):
        if isinstance(given, torch.Tensor):
            where, truncated = f"input {index}, which the model writes to", compiled.settings.truncate_double
            missed += filter(None, [compare_output(where, mine, eager, _own_precision(eager), truncated)])
    parity.differences = [replace(each, input_shapes=parity.run.input_shapes) for each in missed]
    return parity


def _differences(
    compiled: Compiled, outputs: list[Any], wanted: list[Any], floor: torch.dtype | None = None
) -> dict[int, Difference]:
    if len(outputs) != len(wanted):
        return {0: Difference("the number of outputs", "must match", got=len(outputs), wanted=len(wanted))}
    source, truncated, found = compiled.source, compiled.settings.truncate_double, {}
    for index, (mine, eager, name) in enumerate(zip(outputs, wanted, source.outputs, strict=False)):
        precision = source.precision.get(name or "")
        precision = floor if floor and precision and precision not in HALVES else precision
        if difference := compare_output(f"output {index}", mine, eager, precision, truncated):
            found[index] = difference
    return found


def _differences_of(compiled: Compiled, stretches: Stretches) -> list[Difference]:
    """Against the graph whose values were fed in: a decomposition may round unlike the model."""
    if stretches.difference:
        return [stretches.difference]
    return list(_differences(compiled, stretches.outputs, stretches.exported).values())


def _rounding_nodes(compiled: Compiled) -> dict[str, float]:
    """The float nodes that are neither constants nor views."""
    source = compiled.source
    computed = (
        name for name in source.origins.keys() - source.constant if source.steps[name].target not in VIEWS
    )
    return {name: 0.0 for name in computed if source.own_precision[name]}


def _own_precision(value: torch.Tensor) -> torch.dtype | None:
    return value.dtype if value.is_floating_point() else None


def _noise_before_sensitive_nodes(compiled: Compiled, stretches: Stretches) -> dict[str, float]:
    """The errors that the stretches showed. A quantize that reads a model's input has none, but has ties."""
    noise = {name: deviation for name, deviation in stretches.deviations.items() if deviation}
    for node in compiled.lowered:
        if node.target in (QUANTIZE, ROUND_TO_BLOCKS):
            waiting: list[Any] = [node.args[0]]
            while waiting:
                each = waiting.pop()
                if each.op == "placeholder" or EQUALS in each.meta:
                    noise.setdefault(each.meta.get(EQUALS, each.name), 0.0)
                else:
                    waiting.extend(each.all_input_nodes[:1])
    return noise


def _finite_alike(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    got, wanted = widened(got), widened(wanted)
    return all(torch.equal(test(got), test(wanted)) for test in (torch.isnan, torch.isposinf, torch.isneginf))
