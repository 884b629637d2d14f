"""Turns a compiled module into the program that Torch-TensorRT saves, without loading an engine; and back."""

from __future__ import annotations

import base64
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from trtparity._host.builder import targets
from trtparity._host.call.bindings import insert_call, is_engine
from trtparity._host.call.forward import set_forward
from trtparity._host.call.signature import Signature
from trtparity._host.engines.offline import Partition
from trtparity._host.loading import HostError, host, upstream
from trtparity._host.patches.devices import showing_a_gpu
from trtparity._host.patching import replaced
from trtparity._host.releases import is_before
from trtparity.graph.parameters import Parameter

aten = torch.ops.aten

_UNLOADED_ENGINE = "tensorrt.no_op_placeholder_for_execute_engine.default"


def require_programs() -> None:
    if is_before(2, 14):
        raise HostError(
            f"Torch-TensorRT {host().__version__} cannot save engines that it has not loaded; install 2.14 "
            "or later, or name a file such as model.engine for the bare engine"
        )
    # This module defines the op for an unloaded engine. Torch-TensorRT imports it only with its C++ runtime.
    upstream("dynamo.runtime.meta_ops.register_meta_ops:", since=(2, 14))


def without_engines(
    module: GraphModule, partitions: Mapping[str, Partition], capability: targets.Capability
) -> ExportedProgram:
    """Where the node of a partition would hold its engine, it holds the partition's key. Needs the plugin on.

    FX writes a node's arguments into source code, and keeps all such code until the process ends.
    """
    with showing_a_gpu(capability), ExitStack() as stack:
        for key, each in partitions.items():
            stack.callback(setattr, module, each.name, each)
            with replaced(each, "engine", key.encode()):
                setattr(module, each.name, each.as_runtime_module())
        export = upstream("dynamo._exporter:export", since=(2, 14))
        program: ExportedProgram = export(module, cross_compile_module=True, use_legacy_exporter=True)
    for engine in engines_of(program.graph):
        engine.update_arg(_place_of("ENGINE"), base64.b64decode(_field(engine, "ENGINE")).decode())
    program.graph_module.recompile()
    return program


def engines_of(graph: Graph) -> list[Any]:
    return [node for node in graph.nodes if str(node.target) == _UNLOADED_ENGINE]


def _place_of(field: str) -> int:
    """An engine's node takes the inputs, and then the runtime's record of the engine."""
    places = upstream("dynamo.runtime._serialized_engine_layout:SerializedInfoIndex", since=(2, 14))
    return 1 + int(places[f"{field}_IDX"])


def _field(engine: Node, name: str) -> str:
    return str(engine.args[_place_of(name)])


def platform_of(program: ExportedProgram) -> str:
    """The operating system and the processor that its engines were built for, such as "linux_x86_64"."""
    return _field(engines_of(program.graph)[0], "TARGET_PLATFORM")


def current_platform() -> str:
    name = upstream("_enums:Platform._to_serialized_platform", since=(2, 14))
    return str(name(host().Platform.current_platform()))


def as_module(
    program: ExportedProgram, note: Mapping[str, Any], read_engine: Callable[[str], bytes], gpu: int
) -> GraphModule:
    """A module that calls Torch-TensorRT's engine modules, as a compiled one does. They are not loaded yet.

    `read_engine` gives the serialized engine for what a node holds in its place.
    """
    module: Any = program.module()
    _add_guards(module, note)
    for node in engines_of(module.graph):
        engine = _engine_module(node, read_engine(_field(node, "ENGINE")), gpu)
        module.add_submodule(engine.name, engine)  # the runtime's controls find engines by this name
        _call_module(node, engine)
    module.recompile()
    del module.train, module.eval  # export makes both raise, where a compiled module takes them
    return module.eval().requires_grad_(False)


def _add_guards(module: Any, note: Mapping[str, Any]) -> None:
    """trtparity's own: those of PyTorch are slower, and never test for shared memory."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    signature = Signature(merged=dict(note["merged"]), conditions=note["conditions"])
    signature.layout = graph._codegen.pytree_info
    signature.parameters = [Parameter(*each) for each in note.get("parameters", ())]
    signature.needs_dict_order = note.get("needs_dict_order", False)
    signature.arguments = [node.meta.get("val") for node in inputs]
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target = write.args[0]
        signature.written.append(inputs.index(target) if target in inputs else target.target)
    names = (place for place in signature.written if isinstance(place, str))
    signature.state = {name: operator.attrgetter(name)(module) for name in names}
    set_forward(module, signature, dict(enumerate(inputs)))


def _engine_module(node: Node, serialized: bytes, gpu: int) -> Any:
    """For this machine's platform and that GPU, whichever the file records."""
    from trtparity._host.engines.loaded_module import LoadedEngine

    names = upstream("dynamo.runtime._serialized_engine_layout:deserialize_binding_names", since=(2, 14))
    aliases = upstream("dynamo.runtime._TorchTensorRTModule:deserialize_aliased_io", since=(2, 14))
    metadata = LoadedEngine.decode_metadata(_field(node, "SERIALIZED_METADATA"))
    settings = metadata["settings"]
    settings.device, settings.lazy_engine_init = host().Device(gpu_id=gpu), True
    settings.enable_cross_compile_for_windows = False
    since_2_15 = () if is_before(2, 15) else ("num_user_outputs", "pytorch_plugin_ops")
    return LoadedEngine(
        serialized,
        names(_field(node, "INPUT_BINDING_NAMES")),
        names(_field(node, "OUTPUT_BINDING_NAMES")),
        name=_field(node, "NAME").removesuffix("_engine"),
        settings=settings,
        requires_output_allocator=_field(node, "REQUIRES_OUTPUT_ALLOCATOR") == "1",
        requires_native_multidevice=_field(node, "REQUIRES_NATIVE_MULTIDEVICE") == "1",
        symbolic_shape_expressions=metadata["inout_symexprs"],
        aliased_io=aliases(_field(node, "ALIASED_IO")),
        **{name: metadata[name] for name in since_2_15},
    )


def _call_module(node: Any, engine: Any) -> None:
    """Undoes the exporter's step from a module, which returns a single result bare, to the runtime's op."""
    graph, shapes = node.graph, engine.symbolic_shape_expressions
    with graph.inserting_before(node):
        inputs = map(_with_its_bindings_rank, node.args[0], shapes["inputs"])
        call = graph.create_node("call_module", engine.name, tuple(inputs), name=engine.name)
    call.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(call)
    graph.erase_node(node)
    for result in list(call.users):
        if not is_before(2, 15) and shapes["outputs"][result.args[1]].get("is_scalar"):
            for item in list(result.users):  # the module itself turns this output into a number
                item.replace_all_uses_with(result)
                graph.erase_node(item)
        if len(call.meta["val"]) == 1:
            result.replace_all_uses_with(call)
            graph.erase_node(result)


def _with_its_bindings_rank(given: Any, facts: Mapping[str, Any]) -> Any:
    """Format 1 holds a number as a 0-d tensor, but its binding has the shape [1], unless 2.15 saved it."""
    if is_before(2, 15) and facts.get("is_scalar") and given.meta["val"].dim() == 0:
        return insert_call(aten.unsqueeze.default, given, given.meta["val"].unsqueeze(0), 0)
    return given


def stand_in_for_engines(module: GraphModule, partitions: Sequence[Partition]) -> bool:
    """Replaces each engine with the partition that it was built from. False if one is not among them."""
    for node in filter(is_engine, module.graph.nodes):
        serialized = module.get_submodule(node.target).serialized_engine
        own = (each for each in partitions if memoryview(each.engine).cast("B") == serialized)
        if (partition := next(own, None)) is None:
            return False
        setattr(module, node.target, partition)
    return True


def load_engines(module: GraphModule) -> None:
    """Deserializes each engine on its GPU, with Torch-TensorRT's default runtime cache."""
    for node in filter(is_engine, module.graph.nodes):
        engine: Any = module.get_submodule(node.target)
        engine.setup_engine()
        engine.set_output_tensors_as_unowned(True)  # or pre-allocated outputs would overwrite earlier results
        if engine.engine.num_optimization_profiles > 1:
            engine.set_optimization_profile("auto")
