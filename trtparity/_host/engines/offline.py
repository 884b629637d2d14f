"""Compiles through the real Torch-TensorRT and builder, with the evaluator in place of each loaded engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from trtparity import reference
from trtparity._host import host_api
from trtparity._host.builder import host_memory, targets
from trtparity._host.builder.blaming import first_unbuildable, users_line
from trtparity._host.builder.building import build, collected_errors, require_builder
from trtparity._host.builder.kernel_plan import KernelPlan
from trtparity._host.builder.layers import layers_of
from trtparity._host.engines.profiles import Profile, using, with_profiles
from trtparity._host.engines.running import Engine, runtime_module
from trtparity._host.engines.runtime_rules import RuntimeRules
from trtparity._host.loading import answering_cuda_queries, attribute_of, tensorrt, upstream
from trtparity._host.patches.convert_module import Fault, building_with
from trtparity._host.patches.devices import keeping_tensors_on_the_cpu, showing_the_target
from trtparity._host.patches.run_node import observing
from trtparity._host.patching import replaced
from trtparity._host.silence import STDERR, diverted
from trtparity.graph.marks import OUTPUT_NAME

Tap = Callable[[Node, torch.Tensor], torch.Tensor]


_NOT_AN_ENGINE = (
    "this module was compiled under without_gpu(), so it holds the CPU evaluator and no engine, and cannot "
    "be saved, copied or traced; trtparity.build gives a serialized engine without a GPU"
)

saved = SimpleNamespace(partitions=None)
"""Inside `without_gpu`, the partitions whose engines were written to programs."""


class Partition(torch.nn.Module):
    """A part of a model that went to TensorRT. Calling it evaluates its network on the CPU."""

    symbolic_shape_expressions = None
    """Torch-TensorRT saves an engine with these. A partition cannot be saved."""

    def __init__(self, name: str, source: GraphModule) -> None:
        super().__init__()
        self.name = name
        self.nodes: list[Node] = list(source.graph.nodes)
        self.constants: dict[Node, torch.Tensor] = {}
        self.layers: dict[Node, list[Any]] = {}
        """The TensorRT layers that each node became."""
        self.engine: Any = None
        """The serialized engine. It is kept only on request, since it is as large as the weights."""
        self.engine_bytes = 0
        self.plan: KernelPlan | None = None
        self.shapes: dict[str, Sequence[int]] | None = None
        """Set it to a dict, and the next call fills it with the shape of each of the network's tensors."""
        self.converted = False
        self.error: Exception | None = None
        self.failed_node: Node | None = None
        self.aliased_io: dict[str, tuple[str, str]] = {}
        """As on an engine: the outputs, such as a KV cache, that lie in an input's memory."""
        self._tensors: dict[Node, Any] = {}
        self._tensors_in_bodies: dict[Node, Any] = {}
        self._loaded: Engine | None = None

    @property
    def fault(self) -> Fault | None:
        """None if the build succeeded, or if no single node made it fail."""
        return None if self.failed_node is None else Fault(self.failed_node, str(self.error))

    def build(self, source: GraphModule, inputs: Sequence[Any], settings: Any, keep: bool = False) -> None:
        targets.follow(settings)
        self.inputs = inputs
        output_dtypes = upstream("dynamo.conversion._conversion:infer_module_output_dtypes")(
            source, truncate_double=settings.truncate_double
        )
        with collected_errors() as errors, targets.current().on_its_device():
            interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")(
                source, inputs, output_dtypes=output_dtypes, compilation_settings=settings
            )
            self._interpreter = interpreter  # it owns the network and the weights' memory
            self.network = interpreter.ctx.net
            self.refit_names = interpreter.ctx.weight_refit_map.keys()
            with reference.recording() as notes, self._noting(interpreter):
                try:
                    interpreter._construct_trt_network_def()
                except Exception as error:
                    # TensorRT validates a layer only once a later converter asks for its shape.
                    if (named := self.node_named_in(" ".join(errors[:1]))) not in (None, self.failed_node):
                        self.failed_node = named
                        raise RuntimeError(f"TensorRT rejects its layer: {errors[0]}") from error
                    cause = " ".join(
                        [f"{type(error).__name__}: {error}".split("\n\nWhile executing")[0], *errors[:1]]
                    )
                    raise RuntimeError(f"its converter{users_line(error)} raised {cause}") from error
            self.converted = True
            self.aliased_io = dict(attribute_of(interpreter, "_aliased_io", since=(2, 14), otherwise={}))
            self._name_outputs(interpreter._output_names)
            with diverted(STDERR):  # the builder prints some errors, besides logging them
                config = interpreter._populate_trt_builder_config()
                weight_bytes = host_memory.bytes_of(host_api.held_until_built(interpreter.ctx))
                built = build(interpreter.builder, self.network, config, weight_bytes)
        if built is None:
            if not settings.immutable_weights and not torch.cuda.is_available():
                errors.insert(
                    0, "a refittable engine can be built only on a GPU; pass immutable_weights=True here."
                )
            elif errors:
                self.failed_node = self._refused_node(errors)
            raise RuntimeError(f"the builder refused the network: {' '.join(dict.fromkeys(errors))}")
        self.engine = built.engine if keep else None
        self.engine_bytes, self.plan = built.engine_bytes, built.plan
        self._rules = RuntimeRules(interpreter, built.bindings)
        self._evaluator = reference.Evaluator(self.network, notes)

    def _name_outputs(self, names: list[str]) -> None:
        """Torch-TensorRT numbers them in the order that they are computed, not as the model returns them."""
        wanted = [node.meta.get(OUTPUT_NAME) for node in pytree.tree_leaves(self.nodes[-1].args)]
        if None in wanted or not len(set(wanted)) == len(wanted) == len(names):
            return
        renamed: dict[str, Any] = dict(zip(names, wanted, strict=True))
        tensors = {each.name: each for each in map(self.network.get_output, range(self.network.num_outputs))}
        for prefix in ("renamed_", ""):  # no two tensors may share a name at any time
            for name, tensor in tensors.items():
                tensor.name = prefix + renamed[name]
        names[:] = renamed.values()
        self.aliased_io = {renamed[name]: each for name, each in self.aliased_io.items()}

    def on_gpu(self, inputs: Sequence[Any]) -> Any:
        """Runs the engine that was kept."""
        self._loaded = self._loaded or Engine(
            self._interpreter, bytes(self.engine), self.aliased_io, self.name
        )
        return self._loaded(inputs)

    def as_runtime_module(self) -> Any:
        """The kept engine in Torch-TensorRT's own module, which does not load it."""
        with replaced(self._interpreter.compilation_settings, "lazy_engine_init", True):
            return runtime_module(self._interpreter, bytes(self.engine), self.aliased_io, self.name)

    def _noting(self, interpreter: Any) -> AbstractContextManager[None]:
        """Records each node's layers and result while the network is defined."""
        run_node, network, tensor_type = interpreter.run_node, interpreter.ctx.net, tensorrt().ITensor

        def run_and_note(node: Node) -> Any:
            first, self.failed_node = network.num_layers, node
            try:
                result = run_node(node)
            finally:
                self.layers[node] = layers_of(network, first)
            self.failed_node = None
            if isinstance(result, tensor_type) and (node.op != "placeholder" or result.is_network_input):
                self._tensors[node] = result
            elif isinstance(result, torch.Tensor):
                self.constants[node] = result
            return result

        def note_in_a_body(node: Node, result: Any) -> None:
            if isinstance(result, tensor_type):
                self._tensors_in_bodies[node] = result
            elif isinstance(result, torch.Tensor):
                self.constants[node] = result

        return observing(interpreter, run_and_note, note_in_a_body)

    def _refused_node(self, errors: list[str]) -> Node | None:
        message = " ".join(errors)
        named = self.node_named_in(message)
        if named and "ForeignNode" not in message:  # which names only the ends of a fused group
            return named
        for node, tensor in self._tensors.items():
            if f"Tensor {tensor.name} " in message:
                return node if node.op == "call_function" else next(iter(node.users), None)
        return first_unbuildable(self._interpreter, self._tensors, errors[-1]) or named

    def node_named_in(self, message: str) -> Node | None:
        """The node whose layer a message of the builder or the evaluator names."""
        named = [
            (len(layer.name), node)
            for node, layers in self.layers.items()
            for layer in layers
            if layer.name in message
        ]
        return max(named, key=lambda each: each[0])[1] if named else None

    def forward(self, *inputs: Any, tap: Tap | None = None) -> Any:
        """Stands for Torch-TensorRT's module around the engine."""
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise RuntimeError(_NOT_AN_ENGINE)
        if self.error is not None:
            raise RuntimeError(f"{self.name} has no engine: {self.error}")
        outputs = self.execute_engine(self._rules.as_tensors(inputs), tap)
        if self.aliased_io:  # the module hides the caches that only the network had to return
            count = upstream("dynamo.runtime._TorchTensorRTModule:user_output_count", since=(2, 14))
            outputs = outputs[: count(self._interpreter._output_names, self.aliased_io)]
        results = self._rules.as_results(outputs)
        return results[0] if len(results) == 1 else tuple(results)

    def execute_engine(self, inputs: Sequence[torch.Tensor], tap: Tap | None = None) -> list[torch.Tensor]:
        """Stands for the runtime's op, which a saved program calls."""
        fed = self._rules.bind(inputs)
        if tap:
            placeholders = [node for node in self.nodes if node.op == "placeholder"]
            for node, value in zip(placeholders, fed.values(), strict=True):
                own = getattr(node.meta.get("val"), "dtype", value.dtype)  # it may have come in a wider type
                tap(node, value.to(own) if own.itemsize < value.itemsize else value)
            for node, tensor in self._tensors.items():
                if node.op != "placeholder" and tensor.name in fed:  # its converter returned an input
                    tap(node, fed[tensor.name])
            for node, value in self.constants.items():
                tap(node, value)
            for node, tensor in self._tensors_in_bodies.items():
                if tensor.name in fed:
                    tap(node, fed[tensor.name])
        if self.shapes == {}:
            self.shapes.update({name: value.shape for name, value in fed.items()})
            outputs = self._evaluator.run(fed, functools.partial(_note_shape, self.shapes))
        else:
            outputs = self._evaluator.run(fed, self._by_tensor_name(tap) if tap else None)
        self._rules.require_outputs(outputs)
        for name, (input_name, _) in self.aliased_io.items():
            outputs[name] = fed[input_name].contiguous().copy_(outputs[name])  # as the runtime does
        return [outputs[name] for name in self._interpreter._output_names]

    def _by_tensor_name(self, tap: Tap) -> Callable[[str, torch.Tensor], torch.Tensor]:
        nodes: dict[str, list[Node]] = {}
        for node, tensor in (self._tensors | self._tensors_in_bodies).items():
            nodes.setdefault(tensor.name, []).append(node)

        def tap_tensor(name: str, value: torch.Tensor) -> torch.Tensor:
            for node in nodes.get(name, ()):
                value = tap(node, value)
            return value

        return reference.TapInLoops(tap_tensor) if self._tensors_in_bodies else tap_tensor

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(_NOT_AN_ENGINE)

    def set_output_tensors_as_unowned(self, unowned: bool) -> None:
        """Torch-TensorRT calls this on engines. Evaluated outputs are never reused."""

    def setup_engine(self) -> None:
        """Torch-TensorRT calls this under `lazy_engine_init`. There is no engine to load."""


def _note_shape(shapes: dict[str, Sequence[int]], name: str, value: torch.Tensor) -> torch.Tensor:
    shapes[name] = value.shape
    return value


def find_fault(source: GraphModule, inputs: Sequence[Any], settings: Any) -> Fault | None:
    """Builds a failed partition again and records each node's layers, which would slow a good compile."""
    partition = Partition("", source)
    try:
        partition.build(source, inputs, settings)
    except Exception as error:
        partition.error = error
    return partition.fault


@contextmanager
def without_gpu(*, gpu: targets.Gpu = None, keep_going: bool = False) -> Iterator[list[Partition]]:
    """Makes Torch-TensorRT's compile functions work on the CPU, and yields the partitions as they are built.

    `gpu` is the compute capability to build for, such as "8.6"; the default is the device's, else 12.0.
    With `keep_going`, a partition that fails keeps its error and the compile continues.
    A program that is saved inside the block also loads there, with the evaluator in place of its engines.
    """
    with (
        building_partitions(gpu, keep_going) as partitions,
        keeping_tensors_on_the_cpu(),
        replaced(saved, "partitions", []),
    ):
        yield partitions


@contextmanager
def building_partitions(
    gpu: targets.Gpu = None,
    keep_going: bool = False,
    keep_engines: bool = False,
    profiles: Sequence[Profile] = (),
) -> Iterator[list[Partition]]:
    require_builder()
    partitions: list[Partition] = []

    def convert_module(
        source: GraphModule, inputs: Sequence[Any], settings: Any, name: str, **_: Any
    ) -> Partition:
        partitions.append(partition := Partition(name, source))
        try:
            partition.build(source, with_profiles(source, inputs), settings, keep_engines)
        except Exception as error:
            partition.error = error
            if not keep_going:
                raise
        return partition

    with (
        targets.building_for(gpu),
        using(profiles),
        answering_cuda_queries(),
        showing_the_target(),
        building_with(convert_module, partitions),
    ):
        yield partitions
