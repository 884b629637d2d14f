"""A compile through the real Torch-TensorRT, with all that `check` needs to look inside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node

from trtparity._host import compiling, host_api
from trtparity._host.call.signature import Signature
from trtparity._host.offline import Partition, Tap, building_partitions, keeping_tensors_on_the_cpu
from trtparity.checking.running.devices import call_on_the_cpu
from trtparity.checking.running.source import Call, Source, private
from trtparity.converters.losses import mark_losses
from trtparity.graph.copying import copy_graph
from trtparity.graph.devices import gpu_of, move_to_cpu
from trtparity.graph.marks import SIGNATURE


class Compiled:
    source: Source
    settings: Any
    signature: Signature
    module: GraphModule

    def __init__(self, *, to_ship: bool = False) -> None:
        self.to_ship = self.keep_engines = to_ship
        """Engines to ship are made for TensorRT's own runtime."""
        self.lowered: list[Node] = []
        """The graph that Torch-TensorRT partitioned."""
        self.partitions: list[Partition] = []

    def compile(self, program: ExportedProgram, inputs: Sequence[Any], settings: Mapping[str, Any]) -> None:
        """A program on CUDA is decomposed there, as in the user's own compile, and only then leaves it."""
        state, stack = {**program.constants, **program.state_dict}, ExitStack()
        is_on_gpu = gpu_of(program.graph_module) is not None

        def note_source(gm: GraphModule, settings: Any) -> GraphModule:
            if is_on_gpu:
                move_to_cpu(gm)
                stack.enter_context(keeping_tensors_on_the_cpu())
            self.source, self.settings = Source(gm, state.__getitem__), settings
            return gm

        def note_lowered(gm: GraphModule, settings: Any) -> GraphModule:
            host_api.finish_cleanup(gm)
            self.signature = gm.meta.get(SIGNATURE, Signature())
            graph = copy_graph(gm.graph)  # the global partitioner erases the nodes that it moves
            graph.owning_module, self.lowered = gm, list(graph.nodes)
            for copied, node in zip(self.lowered, gm.graph.nodes, strict=True):
                copied.meta = node.meta  # the converters' checks have yet to write their verdicts
            return gm

        with (
            building_partitions(keep_going=True, keep_engines=self.keep_engines) as self.partitions,
            host_api.lowering_with(note_source, first=True),
            host_api.lowering_with(note_lowered),
            stack,
        ):
            if not is_on_gpu:
                stack.enter_context(keeping_tensors_on_the_cpu())
            self.module = compiling.compile_program(program, inputs, settings)
        mark_losses(self.source.nodes, self.source.constants, self.lowered)


class NodeError(RuntimeError):
    """A node that stayed in PyTorch raised the error's cause."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


class _Tapped(Interpreter):
    """Shows the tap each tensor, in PyTorch and inside the engines' networks alike."""

    def __init__(self, module: GraphModule, tap: Tap | None, on_gpu: bool) -> None:
        super().__init__(module)
        self._tap, self._on_gpu, self.extra_traceback = tap, on_gpu, False

    def run_node(self, n: Node) -> Any:
        try:
            value = super().run_node(n)
        except Exception as error:
            if n.op != "call_function":
                raise
            raise NodeError(n) from error
        if n.op == "get_attr" and (
            n.target in self.module._buffers or any(x.target is torch.ops.aten.copy_.default for x in n.users)
        ):
            value = private(value)  # a run may update a buffer in place, and each run must start afresh
        return self._tap(n, value) if self._tap and isinstance(value, torch.Tensor) else value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return call_on_the_cpu(target, args, kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        if isinstance(module, Partition):
            return module.on_gpu(args) if self._on_gpu else module(*args, tap=self._tap)
        if isinstance(module, GraphModule):
            return _Tapped(module, self._tap, self._on_gpu).run(*args, enable_io_processing=False)
        return module(*args, **kwargs)


def run(module: GraphModule, inputs: Sequence[Any], tap: Tap | None = None, on_gpu: bool = False) -> Call:
    """With `on_gpu`, the engines run in place of the evaluator. The nodes between them stay on the CPU."""
    given = [private(each) for each in inputs]
    with torch.no_grad():
        if isinstance(module, GraphModule):
            outputs = _Tapped(module, tap, on_gpu).run(*given, enable_io_processing=False)
        else:  # under require_full_compilation, newer releases return the engine itself
            outputs = module.on_gpu(given) if on_gpu else module(*given, tap=tap)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    outputs = outputs[: len(outputs) - len(compiling.dropped_writes(module))]
    return Call([private(each) for each in outputs], given)
