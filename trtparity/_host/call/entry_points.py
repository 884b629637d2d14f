"""Torch-TensorRT's other ways to a call: each keeps the model's, or says why it cannot."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity._host.assumptions.bare_engines import asserting
from trtparity._host.assumptions.model import note_model
from trtparity._host.call.assigned_buffers import with_old_values_apart
from trtparity._host.call.results import without_assertions
from trtparity._host.call.signature import outputs_of, read_early, read_program
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced, replaced_throughout
from trtparity._host.releases import only_on
from trtparity.graph.marks import SIGNATURE, WRITTEN_BACK
from trtparity.graph.nodes import is_number
from trtparity.graph.sizes import mend_derived_sizes

logger = logging.getLogger("trtparity")


def reading_programs() -> AbstractContextManager[None]:
    stock_lowering = upstream("dynamo.lowering.passes._aten_lowering_pass:pre_export_lowering")

    def pre_export_lowering(program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        program = with_old_values_apart(program)
        mend_derived_sizes(program.graph.nodes)
        read_early.set(read_program(program))
        return stock_lowering(program, *args, **kwargs)

    return replaced_throughout("torch_tensorrt", stock_lowering, pre_export_lowering)


def noting_mutable_modules() -> AbstractContextManager[None]:
    """`MutableTorchTensorRTModule` exports its model by itself."""
    mutable = upstream("dynamo.runtime._MutableTorchTensorRTModule:MutableTorchTensorRTModule")
    stock_export = mutable.get_exported_program

    def get_exported_program(self: Any) -> ExportedProgram:
        program: ExportedProgram = stock_export(self)
        note_model(program, self.original_model)
        return program

    return replaced(mutable, "get_exported_program", get_exported_program)


@only_on(since=(2, 14))
def leaving_buffers_to_us() -> AbstractContextManager[None]:
    """Its own lifting of written buffers loses the call's nesting, and drops their new values."""

    def lift_nothing(gm: GraphModule, *args: Any) -> Any:
        if signature := read_early.get():
            signature.may_bind_state = True
        return gm, []

    return replaced_throughout(
        "torch_tensorrt", upstream("dynamo._compiler:lift_mutated_buffers"), lift_nothing
    )


def _refuse_writes(names: list[str]) -> None:
    if names:
        raise ValueError(
            f"the model writes to {', '.join(names)}, which an engine alone does not; take such state as an "
            "input and return its new value, or use torch_tensorrt.compile"
        )


def keeping_the_call_of_bare_engines() -> AbstractContextManager[None]:
    """For `convert_exported_program_to_serialized_trt_engine`, where no code runs around the engine."""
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
        gm.graph.output_node().args = (tuple(results),)  # it adds the updated caches by itself
        state = upstream("dynamo.utils:prepare_inputs")(list(signature.state.values()))
        with asserting(signature.conditions, gm.graph):
            built = stock_interpret(gm, [*inputs, *state], *rest, **options)
        if writes and len(built.aliased_io) < len(writes):
            _refuse_writes([names[place] for place in writes])
        return built

    return replaced(upstream("dynamo._compiler"), "interpret_module_to_result", interpret)


def _lost_in_one_cuda_graph(module: Any) -> str | None:
    """Torch-TensorRT's wrapper warms up on made-up inputs, replays on copies, and returns flat tensors."""
    if not isinstance(module, GraphModule):
        return None
    if module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        return "writes to its inputs or state"
    layout, results = getattr(module.graph._codegen, "pytree_info", None), outputs_of(module.graph)
    flat = map(pytree.tree_structure, (0, [0] * len(results), (0,) * len(results)))
    if any(not isinstance(each, Node) or is_number(each) for each in results) or (
        layout and layout.out_spec not in flat
    ):
        return "returns more than a sequence of tensors"
    return "needs guards on its arguments" if re.search("require_(frozen|equal)", module.code) else None


def keeping_the_call_in_cuda_graphs() -> AbstractContextManager[None]:
    stock_module = upstream("runtime._cudagraphs:get_cuda_graph_module")

    def get_cuda_graph_module(module: Any) -> Any:
        is_split = any("_run_on_gpu" in name for name, _ in module.named_children())
        if is_split and (reason := _lost_in_one_cuda_graph(module)):
            logger.warning("the model %s, which one CUDA graph would lose; each engine gets its own", reason)
            upstream("runtime._cudagraphs:set_cudagraphs_mode")(True)
            return module
        with without_assertions(module):  # it warms up on made-up inputs
            wrapper = stock_module(module)
        if is_split and (nesting := getattr(module, "_out_spec", None)):  # it would return a list
            wrapper.register_forward_hook(lambda _, __, result: nesting.unflatten(pytree.tree_leaves(result)))
        return wrapper

    return replaced_throughout("torch_tensorrt", stock_module, get_cuda_graph_module)
