"""What trtparity writes into `node.meta`. The host's passes and partitioners carry it along."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch.fx import Node

Outcome = Literal["native", "emulated", "refused", "stock", "failed"]

ORIGIN = "trtparity_origin"
"""The model's own node that this one was made from."""
EQUALS = "trtparity_equals"
"""The name of the model's own node whose value this one has."""
REWRITTEN = "trtparity_rewritten"
"""Set on every node that trtparity added."""
VERDICT = "trtparity_verdict"
"""The node's `Verdict`, once a frontend, check or converter has one."""
HELD_BACK = "trtparity_held_back"
"""Set on a node that stays in PyTorch, whoever has a converter for its op."""
PLAN = "trtparity_plan"
"""How a quantize or dequantize node is to be converted."""


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


def hold_back(node: Node, reason: str) -> None:
    node.meta.update({HELD_BACK: True, VERDICT: Verdict("refused", reason)})
