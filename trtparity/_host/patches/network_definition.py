"""Wraps the step in which `TRTInterpreter` converts a graph to a network."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.fx import GraphModule

from trtparity._host import host_api
from trtparity._host.assumptions.bare_engines import AddAssertion, add_assertions
from trtparity._host.builder import host_memory
from trtparity._host.call.bindings import would_lose_outputs
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity.graph.calls import graph_modules
from trtparity.graph.memory import release_freed_memory
from trtparity.quant import DEQUANTIZE

_WORTH_RELEASING = 2**24
"""Bytes of weights."""


def patch(add_assertion: AddAssertion) -> AbstractContextManager[None]:
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_construct = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter._construct_trt_network_def")

    def construct(self: Any) -> None:
        if not any(map(_dequantizes, graph_modules(self.module))):
            _accumulate_in_float32(self.ctx)
        with _broadcasting_in_the_layer() if _dequantizes(self.module) else nullcontext():
            stock_construct(self)
        add_assertions(self, add_assertion)
        if host_memory.bytes_of(host_api.held_until_built(self.ctx)) >= _WORTH_RELEASING:
            release_freed_memory()  # the temporaries of lowering, before the builder's peak
        if would_lose_outputs(self.module):  # an allocator gives an empty output an address too
            self.ctx.requires_output_allocator = True

    return replaced(interpreter, "_construct_trt_network_def", construct)


def _dequantizes(gm: GraphModule) -> bool:
    return any(node.target is DEQUANTIZE for node in gm.graph.nodes)


def _accumulate_in_float32(ctx: Any) -> None:
    """Eager's fp16 matmuls accumulate in fp32. Without `use_fp32_acc`, TensorRT's may accumulate in fp16.

    The setting casts each operand, which would separate a dequantize layer from its matmul.
    """
    ctx.compilation_settings = copy.copy(ctx.compilation_settings)
    ctx.compilation_settings.use_fp32_acc = True


def _broadcasting_in_the_layer() -> AbstractContextManager[None]:
    """Torch-TensorRT expands the smaller operand of an elementwise layer, which could broadcast it.

    The builder then stores each scale and bias at the activation's size, up to about 1 MB, for every call.
    """
    elementwise = upstream("dynamo.conversion.impl.elementwise.base:")
    add_axes = upstream("dynamo.conversion.converter_utils:broadcast")

    def with_equal_ranks(ctx: Any, target: Any, source_ir: Any, name: str, lhs_val: Any, rhs_val: Any) -> Any:
        return add_axes(ctx, lhs_val, rhs_val, f"{name}_lhs", f"{name}_rhs")

    return replaced(elementwise, "broadcast_to_same_shape", with_equal_ranks)
