"""Turns a compiled module into the program that Torch-TensorRT saves, without loading an engine; and back."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule, Node

from trtparity._host.builder import targets
from trtparity._host.call.bindings import insert_call
from trtparity._host.call.forward import forward_of
from trtparity._host.call.signature import Signature
from trtparity._host.engines.offline import Partition
from trtparity._host.loading import HostError, host, upstream
from trtparity._host.patches.devices import showing_a_gpu
from trtparity._host.releases import is_before
from trtparity.graph.nodes import is_number
from trtparity.graph.sizes import fake_mode_of

UNLOADED_ENGINE = "tensorrt.no_op_placeholder_for_execute_engine.default"
_LOADED_ENGINE = "tensorrt.execute_engine.default"


def require_programs() -> None:
    if is_before(2, 14):
        raise HostError(
            f"Torch-TensorRT {host().__version__} cannot save engines that it has not loaded; install 2.14 "
            "or later, or name a file such as model.engine for the bare engine"
        )
    # This module defines the op for an unloaded engine. Torch-TensorRT imports it only with its C++ runtime.
    upstream("dynamo.runtime.meta_ops.register_meta_ops:", since=(2, 14))


def with_unloaded_engines(
    module: GraphModule, partitions: Sequence[Partition], capability: targets.Capability
) -> ExportedProgram:
    """Needs the plugin on."""
    with showing_a_gpu(capability), ExitStack() as stack:
        for each in partitions:
            stack.callback(setattr, module, each.name, each)
            setattr(module, each.name, each.as_runtime_module())
        export = upstream("dynamo._exporter:export", since=(2, 14))
        program: ExportedProgram = export(module, cross_compile_module=True, use_legacy_exporter=True)
    for engine in engines_of(program):
        with program.graph.inserting_before(engine):
            engine.update_arg(0, list(map(_as_tensor, engine.args[0])))
    program.graph_module.recompile()
    return program


def _as_tensor(given: Node) -> Node:
    """The runtime's op takes only tensors. Its module, which is not saved, would have made one of a size."""
    if not is_number(given):
        return given
    dtype = torch.int64 if isinstance(given.meta["val"], torch.SymInt) else torch.float32
    with fake_mode_of(given.graph.nodes):
        value = torch.empty((), dtype=dtype)
    return insert_call(
        torch.ops.aten.scalar_tensor.default, given, value, dtype=dtype, device=torch.device("cpu")
    )


def engines_of(program: ExportedProgram) -> list[Any]:
    return [node for node in program.graph.nodes if str(node.target) == UNLOADED_ENGINE]


def load_engines(program: ExportedProgram, device: torch.device) -> ExportedProgram:
    """Also moves the nodes around them to that GPU."""
    describe = upstream("dynamo.runtime._serialized_engine_layout:serialize_device_info", since=(2, 14))
    slot = upstream("dynamo.runtime._serialized_engine_layout:DEVICE_IDX", since=(2, 14))
    # The runtime looks for a GPU like the one that is named here, and an engine may serve several.
    present = describe(host().Device(gpu_id=device.index))
    program = move_to_device_pass(program, device)
    for engine in engines_of(program):
        engine.update_arg(1 + slot, present)
    with torch.cuda.device(device):
        return upstream("dynamo._exporter:replace_execute_engine_no_op_node")(program)


def as_module(program: ExportedProgram, note: dict[str, Any]) -> GraphModule:
    """With trtparity's guards: those of PyTorch test every size in Python, and never for shared memory."""
    module: Any = program.module()
    graph, module.validate_inputs = module.graph, False
    inputs = graph.find_nodes(op="placeholder")
    signature = Signature(merged=dict(note["merged"]), conditions=note["conditions"])
    signature.layout = graph._codegen.pytree_info
    signature.arguments = [node.meta.get("val") for node in inputs]
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target = write.args[0]
        signature.written.append(inputs.index(target) if target in inputs else target.target)
    names = (place for place in signature.written if isinstance(place, str))
    signature.state = {name: operator.attrgetter(name)(module) for name in names}
    graph.set_codegen(forward_of(signature, dict(enumerate(inputs))))
    module.recompile()
    for node in graph.find_nodes(op="get_attr"):
        if any(str(user.target) == _LOADED_ENGINE for user in node.users):
            engine = operator.attrgetter(node.target)(module)
            if engine.num_optimization_profiles > 1:
                engine._auto_select_profiles = True
    return module.requires_grad_(False)
