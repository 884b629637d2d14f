"""Wraps `interpret_module_to_result`, which builds a serialized engine with no module around it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch.fx import GraphModule

from trtparity._host.assumptions.bare_engines import asserting
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced
from trtparity.graph.marks import SIGNATURE, WRITTEN_BACK


def patch() -> AbstractContextManager[None]:
    """For `convert_exported_program_to_serialized_trt_engine`: raises if a write would be lost."""
    stock_interpret = upstream("dynamo._compiler:interpret_module_to_result")

    def interpret(gm: GraphModule, inputs: Sequence[Any], *rest: Any, **options: Any) -> Any:
        signature = gm.meta.pop(SIGNATURE)
        signature.drop_assertions(gm.graph)
        results, writes = signature.outputs(gm.graph)
        names = {
            at: at if isinstance(at, str) else node.name for at, node in signature.inputs(gm.graph).items()
        }
        _refuse_writes([names[place] for place, value in writes.items() if WRITTEN_BACK not in value.meta])
        if signature.state and not signature.may_bind_state:
            raise ValueError(
                f"the model writes to {', '.join(signature.state)}; pass lift_mutable_buffers=True"
            )
        gm.graph.output_node().args = (tuple(results),)  # Torch-TensorRT adds the updated caches by itself
        state = upstream("dynamo.utils:prepare_inputs")(list(signature.state.values()))
        with asserting(signature.conditions, gm.graph):
            built = stock_interpret(gm, [*inputs, *state], *rest, **options)
        if writes and len(built.aliased_io) < len(writes):
            _refuse_writes([names[place] for place in writes])
        return built

    return replaced(upstream("dynamo._compiler"), "interpret_module_to_result", interpret)


def _refuse_writes(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"the model writes to {', '.join(names)}, which an engine alone does not; take such state as an "
            "input and return its new value, or use torch_tensorrt.compile"
        )


def returning(result: Any) -> AbstractContextManager[None]:
    """For `check` and `save`: the stock `convert_module` wraps this finished engine, and builds none."""
    return replaced(
        upstream("dynamo.conversion._conversion"), "interpret_module_to_result", lambda *_, **__: result
    )
