"""What trtparity writes into `node.meta`. Torch-TensorRT's passes and partitioners carry it along."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch.fx import Graph, Node

Outcome = Literal["native", "emulated", "refused", "stock", "failed"]

ORIGIN = "trtparity_origin"
"""The model's own node that this one was made from."""
EQUALS = "trtparity_equals"
"""The name of the model's own node whose value this one has."""
BODY = "trtparity_body"
"""On a node of a branch or a loop: the path of the model's own graph that it belongs to."""
OPERAND = "trtparity_operand"
"""On an input of such a graph: its name there."""
REWRITTEN = "trtparity_rewritten"
"""Set on every node that trtparity added."""
CONVERSION = "trtparity_conversion"
"""The node's `Conversion`, once a pass or a converter has one."""
HELD_BACK = "trtparity_held_back"
"""Set on a node that stays in PyTorch, whoever has a converter for its op."""
UNTESTED = "trtparity_untested"
"""Set on a node whose conversion the compile could not try on the evaluator."""
RECIPE = "trtparity_recipe"
"""How a quantize or dequantize node is to be converted."""
REPAIRS = "trtparity_repairs"
"""Each `Repair` that the node came out of, the earliest first."""
WRITTEN_BACK = "trtparity_written_back"
"""Set on a node that an engine is to compute in place, since the model writes it to that input."""
LOSSY = "trtparity_lossy"
"""The node's `Lossy`, if its lowering gives up precision on purpose."""
WIDE_CONSTANTS = "trtparity_wide_constants"
"""On the output node: the `ORIGIN` of each dequantize that a frontend left to constant folding."""
WEIGHT = "trtparity_weight"
"""On a layer whose weight the model has narrow: its `Weight`."""
READS_NARROW = "trtparity_reads_narrow"
"""On a matmul whose weight has the form that its kernel reads narrow: the name and the origin of each
layer of the model that it computes."""
CORRECTS_OFFSETS = "trtparity_corrects_offsets"
"""On the small matmul that applies such a weight's zero points: the same list."""
NVFP4_ACTIVATION = "trtparity_nvfp4_activation"
"""Set on a dequantize of FP4 codes and FP8 scales that the engine computes for the FP4 kernel."""
HAS_FP8_KERNEL = "trtparity_has_fp8_kernel"
"""Set on an attention for which the builder has an FP8 kernel, whether or not it gets it."""
SOFTMAX_SCALE = "_fp8_softmax_scale"
"""Torch-TensorRT's own mark. On an attention, it asks for that kernel and accepts no other."""
ON_CUDA = "trtparity_on_cuda"
"""Set on a node that the model computes on a GPU, where a few of eager's kernels differ from the CPU's."""
HAS_TWIN = "trtparity_has_twin"
"""Set on a `cumsum` whose tensor another one may sum along another axis."""
OUTPUT_NAME = "trtparity_output_name"
"""On a result or a new value of state: what an engine calls it."""
AT_BOUNDARY = "trtparity_at_boundary"
"""Set on a node that only gives a result such as a size, which the compiled module's `forward` computes."""
TESTED_FOR = "trtparity_tested_for"
"""On a test that indices are in range: the names of the nodes that take those indices."""
WARNINGS = "trtparity_warnings"
"""On the output node: what the compile warned of, for the report."""
PARAMETERS = "trtparity_parameters"
"""In the `meta` of a program's module, if trtparity exported it: those of the model's `forward`."""
NEEDS_DICT_ORDER = "trtparity_needs_dict_order"
"""There too: whether the model computes something else for a dict in another order."""
SIGNATURE = "trtparity_signature"
"""In the `meta` of a module that is being lowered: its `Signature`."""
CARRIED = "trtparity_carried"
"""In the `meta` of an engine's module: the types that cross its edge as float16."""


class Conversion(NamedTuple):
    """What became of a node, and why."""

    outcome: Outcome
    reason: str = ""


class Lossy(NamedTuple):
    """How far a node may be from eager, and why. `check` allows nothing else beside rounding."""

    reason: str
    bound: Callable[..., Any] = lambda *_: 0.0
    """The absolute error, from the `args`, `kwargs` and result of the model's node, and then the `reads`.

    Where most of the error is known with its sign, it is a pair: that part, and the bound on the rest."""
    reads: tuple[str, ...] = ()
    """The names of the lowered nodes whose values the bound needs."""
    is_total: bool = False
    """The bound is on all but the result's last rounding, so the usual allowance does not apply."""


class Repair(NamedTuple):
    number: int
    """That of its registration."""
    function_id: int
    packet: str
    """The op that it replaced, without its overload."""
    summary: str


def hold_back(node: Node, reason: str) -> None:
    node.meta.update({HELD_BACK: True, CONVERSION: Conversion("refused", reason)})


def warn(graph: Graph, message: str) -> None:
    logging.getLogger("trtparity").warning("%s", message)
    graph.output_node().meta.setdefault(WARNINGS, []).append(message)
