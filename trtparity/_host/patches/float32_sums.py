"""Asks for fp32 sums in fp16 matmuls, as eager has them. Without `use_fp32_acc`, TensorRT may sum in fp16."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Node

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


@contextmanager
def summing_in_float32(*, unless: Callable[[Node], bool]) -> Iterator[None]:
    """The request is a cast of each operand, so a network with a node that `unless` picks goes without."""
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_construct = interpreter._construct_trt_network_def

    def construct(self: Any) -> Any:
        graphs = (each.graph for each in self.module.modules() if hasattr(each, "graph"))
        if not any(unless(node) for graph in graphs for node in graph.nodes):
            self.ctx.compilation_settings = copy.copy(self.ctx.compilation_settings)
            self.ctx.compilation_settings.use_fp32_acc = True
        return stock_construct(self)

    with replaced(interpreter, "_construct_trt_network_def", construct):
        yield
