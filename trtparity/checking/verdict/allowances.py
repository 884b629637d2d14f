"""What a run of right nodes may do unlike eager, noted node by node for the comparison of the outputs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.checking.explain.outcomes import layers_with_offsets, origin_of
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.verdict import rounding
from trtparity.checking.verdict.compare import precision_of
from trtparity.checking.verdict.indices import Selection
from trtparity.checking.verdict.scan_bounds import is_bounded
from trtparity.graph.layers import factors
from trtparity.graph.marks import MOVED_ZERO_POINT, ORIGIN, SOFTMAX_SCALE
from trtparity.graph.views import VIEWS
from trtparity.report import Exemption


def _is_open(node: Any, value: Tensor) -> bool:
    """Whether the last bits of a node's inputs can change its value by much more."""
    maker = node.args[0] if node.target is operator.getitem else node
    if selection := Selection.of(node):
        return selection.is_indices or selection.is_unordered
    if not any(precision_of(each.meta.get("val")) for each in maker.all_input_nodes):
        return False
    jumps = not precision_of(value) or rounding.is_step_function(maker) or rounding.is_quantization(maker)
    return jumps or is_bounded(node.target, value.dtype)


class Allowances:
    def __init__(self, compiled: Compiled) -> None:
        self._source = source = compiled.source
        self.choices: dict[Node, Tensor] = {}
        """The run's values where a near tie, or the order of a scan, leaves the result open."""
        self.noise: dict[Node, float] = {}
        """The absolute rounding error of the few nodes that have one."""
        self.exemptions: dict[tuple[str, str], Exemption] = {}
        self.fp8_softmax: dict[Node, float] = {
            source.nodes[node.meta[ORIGIN].name]: scale
            for node in compiled.lowered
            if (scale := node.meta.get(SOFTMAX_SCALE)) and ORIGIN in node.meta
        }
        self._with_offsets = layers_with_offsets(compiled)
        self.shifts: dict[Node, float] = {}
        """The steady error of each layer whose input's zero point went into its bias."""
        self._shifted = {origin_of(node).name for node in compiled.lowered if MOVED_ZERO_POINT in node.meta}

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        """As eager, but for the softmax that an attention kernel rounds."""
        if node in self.fp8_softmax:
            return rounding.attention_with_fp8_softmax(node, args, kwargs, self.fp8_softmax[node])
        return self._source.compute(node, args, kwargs)

    def follow(self, node: Node, value: Any) -> None:
        if isinstance(value, Tensor) and not self._source.constants.is_known(node) and _is_open(node, value):
            self.choices[node] = value

    def measure_noise(self, node: Any, args: Any, kwargs: Any, value: Any) -> None:
        if node in self.noise or self._source.constants.is_known(node):
            return
        if node.name in self._shifted and len(multiplied := factors(node)) == 2:
            self.shifts[node] = rounding.shift_noise(*(args[node.args.index(each)] for each in multiplied))
        if node.target in VIEWS or node.target is operator.getitem:
            self.noise[node] = self.noise.get(node.args[0], 0.0)
        elif node.name in self._with_offsets:
            self.noise[node] = rounding.offset_noise(value)
        else:
            self.noise[node] = rounding.formula_noise(node, args) or rounding.grid_noise(node, args, kwargs)

    def note(self, node: Node, elements: Tensor, reason: str) -> None:
        """Names an exemption, if it covers any of the node's elements."""
        if (count := int(elements.sum())) and (origin := node.meta.get(ORIGIN)):
            self.exemptions[origin.name, reason] = Exemption(reason, count, *origin)

    def note_choice(self, node: Node, elements: Tensor) -> None:
        if is_bounded(node.target, torch.float32):
            self.note(node, elements, "a scan differs from eager's, within the bound for fp32 accumulation")
        elif Selection.of(node):
            self.note(node, elements, "indices differ at near ties, and select values that match")
        else:
            self.note(node, elements, "rounding takes values to the other side of a tie or a threshold")
