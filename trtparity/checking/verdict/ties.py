"""Where correct nodes may still diverge from eager, as at a rounding tie. Eager then repeats their choice."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from trtparity.checking.running.source import Source
from trtparity.checking.verdict.compare import precision_of
from trtparity.checking.verdict.indices import Selection
from trtparity.checking.verdict.rounding import is_quantization
from trtparity.graph.marks import LOSSY, ORIGIN
from trtparity.graph.nodes import is_step_function, maker_of
from trtparity.report import Exemption


def is_discontinuous(node: Any, value: Tensor) -> bool:
    """Whether the last bits of a node's inputs can change its value by much more."""
    maker = maker_of(node)
    if selection := Selection.of(node):
        return selection.is_indices or selection.is_unordered
    jumps = not precision_of(value) or is_step_function(maker) or is_quantization(maker)
    return jumps and any(precision_of(each.meta.get("val")) for each in maker.all_input_nodes)


def is_whole_step(node: Node, value: Tensor) -> bool:
    """A step function's whole numbers are integers in all but their type, so they have no tolerance."""
    return is_step_function(node) and value.is_floating_point() and not value.frac().nan_to_num().any()


def is_decided_by_sizes(node: Node, value: Tensor, source: Source) -> bool:
    """Whether a jump depends on sizes alone. If it differs, it does so in every call with those sizes."""
    is_step = is_discontinuous(node, value) and not Selection.of(node) and not is_quantization(maker_of(node))
    return is_step and node not in source.from_data


@dataclass
class Choices:
    values: dict[Node, Tensor] = field(default_factory=dict)
    """The run's values at discontinuous nodes, and at those that lose more than rounding."""
    losses: dict[Node, Any] = field(default_factory=dict)
    """How much the latter lose, for a run on a GPU, which shows no choices."""
    exemptions: dict[tuple[str, str], Exemption] = field(default_factory=dict)
    has_ties: bool = False

    def note(self, node: Node, elements: Tensor, reason: str) -> None:
        """Records an exemption, if it covers any of the node's elements. Those are marked, or counted."""
        if (count := int(elements.sum())) and (origin := node.meta.get(ORIGIN)):
            self.exemptions[origin.name, reason] = Exemption(reason, count, *origin)

    def note_tie(self, node: Node, elements: Tensor) -> None:
        self.has_ties = True
        if Selection.of(node):
            self.note(node, elements, "indices differ at near ties, and select values that match")
        elif node not in self.losses:
            self.note(node, elements, "rounding takes values to the other side of a tie or a threshold")
        elif LOSSY not in node.meta:
            self.note(node, elements, "its terms cancel, and the difference is within their rounding")
