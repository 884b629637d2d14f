"""Lets an elementwise layer broadcast by itself, in an engine that holds quantized values.

Torch-TensorRT first expands the operand with fewer axes. The builder then stores each scale and bias at the
size of the activation, up to about 1 MB, and every call reads that.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.fx import Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def broadcasting_beside(is_quantized: Callable[[Node], bool]) -> AbstractContextManager[None]:
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    elementwise = upstream("dynamo.conversion.impl.elementwise.base:")
    stock_construct = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter._construct_trt_network_def")
    add_axes = upstream("dynamo.conversion.converter_utils:broadcast")

    def with_equal_ranks(ctx: Any, target: Any, source_ir: Any, name: str, lhs_val: Any, rhs_val: Any) -> Any:
        return add_axes(ctx, lhs_val, rhs_val, f"{name}_lhs", f"{name}_rhs")

    def construct(self: Any) -> Any:
        applies = any(map(is_quantized, self.module.graph.nodes))
        with replaced(elementwise, "broadcast_to_same_shape", with_equal_ranks) if applies else nullcontext():
            return stock_construct(self)

    return replaced(interpreter, "_construct_trt_network_def", construct)
