"""From 2.14 on, Torch-TensorRT computes the new values of the buffers that a model writes, and drops them.

It also raises when the model returns such a buffer.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.graph import CodeGen

from trtparity._host import buffers
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity._host.releases import only_on


class _WritingBuffers(CodeGen):
    """Only `forward` changes. Torch-TensorRT's exporters read the graph, and declare these writes."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def generate_output(self, output_args: Any, *args: Any, **kwargs: Any) -> str:
        returned, values = output_args[: -len(self._names)], output_args[-len(self._names) :]
        writes = (
            f"getattr(self, {name!r}).copy_({new}); " for name, new in zip(self._names, values, strict=True)
        )
        return f"{''.join(writes)}return {returned!r}"


@only_on(since=(2, 14))
@contextmanager
def writing_buffers() -> Iterator[None]:
    stock_lift = upstream("dynamo._compiler:lift_mutated_buffers")

    def lift(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        for write in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            write.replace_all_uses_with(write.args[1])
        return stock_lift(gm, *args, **kwargs)

    def write_hidden_outputs(gm: GraphModule, num_hidden: int) -> None:
        if num_hidden:
            gm.graph.set_codegen(_WritingBuffers(buffers.among_the_outputs(gm)))
            gm.recompile()

    compiler = upstream("dynamo._compiler")
    with (
        replaced(compiler, "lift_mutated_buffers", lift),
        replaced(compiler, "hide_copyback_outputs", write_hidden_outputs),
    ):
        yield
