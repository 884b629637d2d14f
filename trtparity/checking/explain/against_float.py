"""Is quantizing worth it? The plan of the same model without its quantization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from trtparity import plugin
from trtparity._host import host_api
from trtparity.checking.explain.kernels import estimated_time_of, plan_at
from trtparity.checking.running.compiled import Compiled
from trtparity.graph.devices import as_if_on_the_cpu
from trtparity.lowering.quantization.activations.convolutions import SLOWER_IN_INT8
from trtparity.lowering.quantization.unquantizing import unquantize
from trtparity.lowering.rewriter.editor import GraphEditor
from trtparity.report import Report

_MOST_OF_FLOAT = 1.005
"""Less than this prints as 1.00."""


def _without_quantization(gm: GraphModule, settings: Any) -> GraphModule:
    with as_if_on_the_cpu(gm), GraphEditor(gm) as graph:
        unquantize(graph)
    gm.recompile()
    return gm


def compare_with_float(
    report: Report, compile: Callable[[], Compiled], inputs: Sequence[Any], profile: int
) -> None:
    options = plugin.current_options()
    # Even beside a stock compile, only the frontends know which ops quantize.
    with (
        plugin.switched_to(options or plugin.Options()),
        host_api.lowering_with(_without_quantization, before="constant_fold"),
    ):
        floats = compile()
    if errors := [each.error for each in floats.partitions if each.error]:
        report.notes.append(f"the float model did not build, so there is no comparison: {errors[0]}")
        return
    plan = plan_at(floats, inputs, profile)
    report.float_bytes_moved, report.float_multiply_adds = plan.bytes_moved, plan.multiply_adds
    report.float_engine_bytes = sum(each.engine_bytes for each in floats.partitions)
    ours, theirs = estimated_time_of(report.kernels), estimated_time_of(plan.kernels)
    if ours and theirs:
        report.time_against_float = ours / theirs
        # The plans say more than the shapes from which the compile had to guess.
        report.warnings = [each for each in report.warnings if not each.startswith(SLOWER_IN_INT8)]
        if ours > _MOST_OF_FLOAT * theirs:
            way_out = 'try prefer="speed", or ' if options and options.prefer != "speed" else ""
            report.warnings.append(
                f"by an estimate, the quantized model takes {ours / theirs:.2f} times as long "
                f"as the float one; {way_out}serve the float model unless its size matters more"
            )
