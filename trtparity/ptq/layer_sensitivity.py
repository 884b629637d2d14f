"""Ranks a model's layers by the error that quantizing each one puts into the outputs."""

from __future__ import annotations

import glob
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from trtparity.ptq.activation_scales import ScaleRule
from trtparity.ptq.batches import Call, calls, with_progress
from trtparity.ptq.calibration import collect_on_one_graph
from trtparity.ptq.exclusions import Exclusions
from trtparity.ptq.exporting import Model, check_model
from trtparity.ptq.layers import Layer
from trtparity.ptq.partial_runs import PartialRuns
from trtparity.ptq.placement import Placement, commutes_with_rounding, place
from trtparity.ptq.program_editor import ProgramEditor
from trtparity.ptq.qdq_insertion import insert_qdq

_SUGGESTED = 3
_PRINTED = 20


@dataclass(frozen=True)
class LayerSensitivity:
    module: str
    """The name that `exclude` takes."""
    snr: float
    """Of the model's outputs, in dB, with only this layer quantized."""


class Sensitivity(list[LayerSensitivity]):
    """The layers, worst first. Prints as a table."""

    def __init__(
        self, rows: Iterable[LayerSensitivity], snr: float, exclude: list[str], snr_with_exclude: float
    ) -> None:
        super().__init__(rows)
        self.snr = snr
        """With all layers quantized."""
        self.exclude = exclude
        """What to try: the caller's own exclusions, and the worst layers."""
        self.snr_with_exclude = snr_with_exclude

    def __str__(self) -> str:
        names = [row.module if row.module.isprintable() else repr(row.module) for row in self[:_PRINTED]]
        width = max(map(len, ["Layer", *names]))
        powers = [10 ** (-row.snr / 10) for row in self]
        lines = [f"{'Layer':<{width}}  SNR alone  Share of noise"]
        for name, row, power in zip(names, self, powers, strict=False):
            share = f"{power / sum(powers):.1%}" if 0 < sum(powers) < math.inf else "-"
            lines.append(f"{name:<{width}}  {row.snr:6.1f} dB  {share:>14}")
        if len(self) > _PRINTED:
            lines.append(f"and {len(self) - _PRINTED} more, at {self[_PRINTED].snr:.1f} dB or better")
        lines.append(f"\nWith every layer quantized: {self.snr:.1f} dB.")
        return "\n".join([*lines, f"Try exclude={self.exclude!r}: {self.snr_with_exclude:.1f} dB."])

    __repr__ = __str__


def sensitivity(
    model: Model,
    batches: Iterable[Any],
    *,
    format: str = "int8",
    method: str | None = "auto",
    exclude: str | Iterable[str] = (),
    embeddings: bool = False,
    percentile: float | None = None,
    scenario: str | None = None,
) -> Sensitivity:
    """Ranks the layers that `quantize` would quantize with these arguments. `model` stays as it is.

    The batches are held in memory, calibrate the scales, and then run once more for each layer, from that
    layer on. The error is that of all float outputs together, against the float model's.
    """
    rule, exclusions = ScaleRule.checked(format, method, percentile, scenario), Exclusions(exclude)
    check_model(model, None)
    program, histograms, fitting = collect_on_one_graph(
        model, list(calls(batches, progress=False)), exclusions
    )
    editor = ProgramEditor(program)
    placement = place(editor, exclusions, embeddings=embeddings)
    groups: dict[str, list[Layer]] = {}
    for layer in (*placement.tables, *placement.layers):
        groups.setdefault(placement.exclusion_names[layer.node], []).append(layer)
    if not groups:
        raise ValueError(
            "there is nothing to rank: the model has no float convolution or linear layer outside exclude"
        )
    everything = _rounding_nodes(placement)
    # A layer answers for all that its exclusion would leave in float: its skip connection and pooling too.
    own = [everything - _rounding_nodes(placement.without(layers)) for layers in groups.values()]
    runs = PartialRuns(editor)
    insert_qdq(editor, placement, histograms, rule)

    *snrs, overall = _snrs(runs, fitting, [*own, everything], "Measuring layers")
    ranks = sorted(range(len(own)), key=snrs.__getitem__)
    rows = [LayerSensitivity(*row) for row in zip(groups, snrs, strict=True)]
    worst = ranks[: max(min(_SUGGESTED, len(ranks) - 1), 1)]
    (improved,) = _snrs(runs, fitting, [everything.difference(*(own[i] for i in worst))], "Trying exclude")
    suggested = [*exclusions.patterns, *(glob.escape(rows[i].module) for i in worst)]
    return Sensitivity((rows[i] for i in ranks), overall, suggested, improved)


def _rounding_nodes(placement: Placement) -> set[Node]:
    """The nodes whose arguments quantization changes, but for those that only pass rounded values on."""
    layers = (*placement.layers, *placement.tables)
    nodes = {node for layer in layers for node in (layer.node, layer.weight.user, layer.output)}
    consumers = itertools.chain.from_iterable(placement.consumers.values())
    return nodes.union(node for node in consumers if not commutes_with_rounding(node))


@torch.no_grad()
def _snrs(runs: PartialRuns, batches: Sequence[Call], variants: list[set[Node]], label: str) -> list[float]:
    """For each set of nodes, the outputs' SNR in dB with those alone quantized."""
    signal, noises = 0.0, [0.0] * len(variants)
    reruns = [runs.variant(each) for each in variants]
    for batch, index in with_progress(list(itertools.product(batches, range(len(reruns)))), label, "run"):
        if index == 0:
            floats = runs.in_float(batch, reruns)
            wanted = runs.outputs(floats)
            signal += sum(float(each[each.isfinite()].double().square().sum()) for each in wanted)
        noises[index] += sum(map(_noise, runs.outputs(runs.quantized(floats, reruns[index])), wanted))
    if not signal:
        raise ValueError(
            "the model's outputs hold no float but 0, NaN and infinity, so there is no error to measure; "
            "return logits or features, before any argmax"
        )
    return [10 * (math.log10(signal) - math.log10(noise)) if noise else math.inf for noise in noises]


def _noise(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """Masked outputs do not count. A result of another size, or a new NaN, is as wrong as can be."""
    if got.shape != wanted.shape:
        return math.inf
    noise = float((got.double() - wanted.double())[wanted.isfinite()].square().sum())
    return math.inf if math.isnan(noise) else noise
