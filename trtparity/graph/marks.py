"""What trtparity writes into `node.meta`. Torch-TensorRT's passes and partitioners carry it along."""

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
"""The node's `Verdict`, once a pass or a converter has one."""
HELD_BACK = "trtparity_held_back"
"""Set on a node that stays in PyTorch, whoever has a converter for its op."""
PLAN = "trtparity_plan"
"""How a quantize or dequantize node is to be converted."""
REPAIRS = "trtparity_repairs"
"""Each `Repair` that the node came out of, the earliest first."""
WRITTEN_BACK = "trtparity_written_back"
"""Set on a node that an engine is to compute in place, since the model writes it to that input."""
MOVED_ZERO_POINT = "trtparity_moved_zero_point"
"""Set on the result of a layer whose input's zero point went into its bias."""
WIDE_CONSTANTS = "trtparity_wide_constants"
"""On the output node: the `ORIGIN` of each dequantize that a frontend left to constant folding."""


class Verdict(NamedTuple):
    outcome: Outcome
    reason: str = ""


class Repair(NamedTuple):
    number: int
    """That of its registration."""
    function_id: int
    packet: str
    """The op that it replaced, without its overload."""
    summary: str


def hold_back(node: Node, reason: str) -> None:
    node.meta.update({HELD_BACK: True, VERDICT: Verdict("refused", reason)})
