"""A compile through the real Torch-TensorRT, with all that `check` needs to look inside it."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from trtparity import progress
from trtparity._host import host_api
from trtparity._host.call.signature import Signature
from trtparity._host.engines import compiling
from trtparity._host.engines.offline import Partition, Tap, building_partitions
from trtparity._host.engines.profiles import Profile
from trtparity._host.loading import attribute_of
from trtparity._host.patches.devices import keeping_tensors_on_the_cpu
from trtparity._host.patching import replaced
from trtparity.checking.running.calls import Call, calls, cpu_copy
from trtparity.checking.running.devices import OnTheCpu, call_on_the_cpu
from trtparity.checking.running.source import Source
from trtparity.converters.losses import mark_losses
from trtparity.graph.constants import written_nodes
from trtparity.graph.copying import copy_graph
from trtparity.graph.devices import CPU, gpu_of, move_to_cpu
from trtparity.graph.marks import OUTPUT_NAME, SIGNATURE
from trtparity.graph.nodes import dtype_of
from trtparity.graph.running import evaluate, run_module


class Compiled:
    program: ExportedProgram
    source: Source
    settings: Any
    signature: Signature
    module: GraphModule

    def __init__(self, *, to_ship: bool = False) -> None:
        self.to_ship = self.keep_engines = to_ship
        """Engines to ship are made for TensorRT's own runtime."""
        self.may_run = True
        """False under `check=False`, where the model is too large to run."""
        self.runs_engines = False
        """Whether `calls` runs the engines, on a GPU. The nodes between them stay on the CPU."""
        self.lowered: list[Node] = []
        """The graph that Torch-TensorRT partitioned."""
        self.partitions: list[Partition] = []
        self.profiles: Sequence[Profile] = ()
        self.output_names: Sequence[str] = ()
        """The user's names for the outputs that are tensors or sizes."""

    def compile(
        self,
        program: ExportedProgram,
        inputs: Sequence[Any],
        settings: Mapping[str, Any],
        structure: Any = None,
    ) -> None:
        """A program on CUDA is decomposed there, as in the user's own compile, and only then leaves it."""
        _copy_written_state(program)
        state, stack = {**program.constants, **program.state_dict}, ExitStack()
        self._was_on_gpu = is_on_gpu = gpu_of(program.graph_module) is not None

        lowered_modules: list[torch.nn.Module] = []

        def note_source(gm: GraphModule, settings: Any) -> GraphModule:
            if is_on_gpu:
                move_to_cpu(gm)
                stack.enter_context(keeping_tensors_on_the_cpu())
            self.source, self.settings = Source(gm, state.__getitem__), settings
            return gm

        def note_lowered(gm: GraphModule, settings: Any) -> GraphModule:
            host_api.finish_cleanup(gm)
            lowered_modules[:] = gm.modules()
            self.signature = gm.meta.get(SIGNATURE, Signature())
            results = (each for each in self.signature.outputs(gm.graph)[0] if isinstance(each, Node))
            for result, name in zip(results, self.output_names, strict=False):
                result.meta.setdefault(OUTPUT_NAME, name)
            graph = copy_graph(gm.graph)  # the global partitioner erases the nodes that it moves
            graph.owning_module, self.lowered = gm, list(graph.nodes)
            for copied, node in zip(self.lowered, gm.graph.nodes, strict=True):
                copied.meta = node.meta  # the converters' checks have yet to write their verdicts
            return gm

        with (
            building_partitions(
                keep_going=True, keep_engines=self.keep_engines, profiles=self.profiles
            ) as self.partitions,
            host_api.lowering_with(note_source, first=True),
            host_api.lowering_with(note_lowered),
            stack,
        ):
            if not is_on_gpu:
                stack.enter_context(keeping_tensors_on_the_cpu())
            self.module = compiling.compile_program(program, inputs, settings, structure)
        self.program = program
        mark_losses(self.source.nodes, self.source.constants, self.lowered)
        graphs = (each.graph for each in lowered_modules if isinstance(each, GraphModule))
        in_bodies = {self.source.body_of(graph.output_node()): graph.nodes for graph in graphs}
        for body in self.source.bodies.values():
            mark_losses(body.nodes, body.constants, in_bodies.get(body, ()))

    @property
    def is_autocast(self) -> bool:
        return bool(attribute_of(self.settings, "enable_autocast", since=(2, 10)))

    def takes_empty_axes(self) -> bool:
        shapes = (spec.shape for each in self.partitions for spec in each.inputs if not spec.is_shape_tensor)
        return any(0 in each["min_shape"] for each in shapes if isinstance(each, dict))

    def _targets(self) -> dict[str, str]:
        """The compiled module's name for each tensor that the model writes, unless it was folded away."""
        held = {*dict(self.module.named_buffers()), *dict(self.module.named_parameters())}
        spellings = ((name, each) for name in self.source.state for each in compiling.names_of_state(name))
        return {name: each for name, each in spellings if each in held}

    def state(self) -> dict[str, torch.Tensor]:
        """The tensors that the model writes, as the module holds them now."""
        held = {name: operator.attrgetter(each)(self.module) for name, each in self._targets().items()}
        return self.source.state | held

    def calls(self, inputs: Sequence[Any], structure: Any, count: int) -> list[Call]:
        """Calls the module's own `forward` several times in a row. Its state is put back afterwards."""
        with ExitStack() as stack, OnTheCpu() if self._was_on_gpu else nullcontext():
            stack.enter_context(progress.part("the compiled module"))
            for each in map(self.state().__getitem__, self._targets()):
                stack.callback(each.detach().copy_, cpu_copy(each))
            if self.runs_engines:
                for part in self.partitions:
                    stack.enter_context(replaced(part, "forward", lambda *xs, part=part: part.on_gpu(xs)))
            return list(itertools.islice(calls(self.module, inputs, structure, CPU, self.state), count))

    def run(
        self, inputs: Sequence[Any], tap: Tap | None = None, before: Mapping[str, Any] | None = None
    ) -> Call:
        """Runs node by node, on the evaluator, and on copies of the inputs and the state."""
        state = {name: cpu_copy(each) for name, each in {**self.state(), **(before or {})}.items()}
        held, given = (
            {each: state[name] for name, each in self._targets().items()},
            list(map(cpu_copy, inputs)),
        )
        with torch.no_grad(), self._counting(tap) as tap:
            if isinstance(self.module, GraphModule):
                outputs = _run_tapped(self.module, given, tap, held)
            else:  # under require_full_compilation, newer releases return the engine itself
                outputs = self.module(*given, tap=tap)
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        outputs = outputs[: len(outputs) - len(compiling.dropped_writes(self.module))]
        return Call(list(map(cpu_copy, outputs)), given, state)

    @contextmanager
    def _counting(self, tap: Tap | None) -> Iterator[Tap | None]:
        """Shows how many nodes `tap` has seen."""
        waiting = {node.name for node in self.lowered if node.op == "call_function" and dtype_of(node)}
        with progress.part("nodes", len(waiting)) if tap else progress.part("the evaluator") as part:

            def counting(node: Node, value: torch.Tensor) -> torch.Tensor:
                assert tap is not None
                waiting.discard(node.name)
                part.done = part.total - len(waiting)
                return tap(node, value)

            yield counting if tap else None


def _copy_written_state(program: ExportedProgram) -> None:
    """A stock compile may fold a write into the tensor itself, which is the caller's."""
    signature = program.graph_signature
    names = signature.inputs_to_parameters | signature.inputs_to_buffers
    names = {**names, **signature.inputs_to_lifted_tensor_constants}
    written = {names.get(node.name) for node in written_nodes(program.graph.nodes)}
    written |= {spec.target for spec in signature.output_specs}
    for tensors in (program.state_dict, program.constants):
        for name in written & tensors.keys():
            tensors[name] = copy.deepcopy(tensors[name])


class NodeError(RuntimeError):
    """A node that stayed in PyTorch raised an error, which is this one's `__cause__`."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


def _run_tapped(
    gm: GraphModule, inputs: Sequence[Any], tap: Tap | None, state: Mapping[Any, torch.Tensor]
) -> Any:
    """Passes each tensor through `tap`, in PyTorch and inside the engines' networks alike."""

    def untapped(node: Node, args: Any, kwargs: Any) -> Any:
        if node.op == "call_function":
            try:
                return call_on_the_cpu(node.target, args, kwargs)
            except Exception as error:
                raise NodeError(node) from error
        if node.op == "get_attr" and node.target in state:
            return state[node.target]
        if node.op == "call_module":
            module = operator.attrgetter(str(node.target))(gm)
            if isinstance(module, Partition):
                return module(*args, tap=tap)
            if isinstance(module, GraphModule):
                return _run_tapped(module, args, tap, {})
        return evaluate(gm, node, args, kwargs)

    def tapped(node: Node, args: Any, kwargs: Any) -> Any:
        value = untapped(node, args, kwargs)
        return tap(node, value) if tap and isinstance(value, torch.Tensor) else value

    return run_module(gm, inputs, tapped)
