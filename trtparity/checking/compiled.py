"""A compile through the real Torch-TensorRT, with all that `check` needs to look inside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node

from trtparity._host import buffers, compiling, seams
from trtparity._host.offline import Partition, Tap, without_gpu
from trtparity.checking.source import Call, Source, private
from trtparity.graph.copying import copy_graph


class Compiled:
    source: Source
    settings: Any
    module: GraphModule

    def __init__(self) -> None:
        self.lowered: list[Node] = []
        """The graph that Torch-TensorRT partitioned."""
        self.partitions: list[Partition] = []

    def compile(self, program: ExportedProgram, inputs: Sequence[Any], settings: Mapping[str, Any]) -> None:
        state = {**program.constants, **program.state_dict}

        def note_source(gm: GraphModule, settings: Any) -> GraphModule:
            self.source, self.settings = Source(gm, state.__getitem__), settings
            return gm

        def note_lowered(gm: GraphModule, settings: Any) -> GraphModule:
            graph = copy_graph(gm.graph)  # the global partitioner erases the nodes that it moves
            graph.owning_module, self.lowered = gm, list(graph.nodes)
            for copied, node in zip(self.lowered, gm.graph.nodes, strict=True):
                copied.meta = node.meta  # the converters' checks have yet to write their verdicts
            return gm

        with (
            without_gpu(keep_going=True) as self.partitions,
            seams.lowering_with(note_source, first=True),
            seams.lowering_with(note_lowered),
        ):
            self.module = compiling.compile_program(program, inputs, settings)


class NodeError(RuntimeError):
    """A node that stayed in PyTorch raised the error's cause."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


class _Tapped(Interpreter):
    """Shows the tap each tensor, in PyTorch and inside the engines' networks alike."""

    def __init__(self, module: GraphModule, tap: Tap | None) -> None:
        super().__init__(module)
        self._tap, self.extra_traceback = tap, False

    def run_node(self, n: Node) -> Any:
        try:
            value = super().run_node(n)
        except Exception as error:
            if n.op != "call_function":
                raise
            raise NodeError(n) from error
        if n.op == "get_attr" and n.target in self.module._buffers:
            value = value.clone()  # a run may update a buffer in place, and each run must start afresh
        return self._tap(n, value) if self._tap and isinstance(value, torch.Tensor) else value

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = self.fetch_attr(target)
        if isinstance(module, Partition):
            return module(*args, tap=self._tap)
        if isinstance(module, GraphModule):
            return _Tapped(module, self._tap).run(*args, enable_io_processing=False)
        return module(*args, **kwargs)


def run(module: GraphModule, inputs: Sequence[Any], tap: Tap | None = None, device: str = "cpu") -> Call:
    given = [private(each).to(device) if isinstance(each, torch.Tensor) else each for each in inputs]
    with torch.no_grad():
        if isinstance(module, GraphModule):
            outputs = _Tapped(module, tap).run(*given, enable_io_processing=False)
        else:  # under require_full_compilation, newer releases return the engine itself
            outputs = module(*given, tap=tap) if isinstance(module, Partition) else module(*given)
    outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
    outputs = outputs[: len(outputs) - len(buffers.among_the_outputs(module))]
    given = [each.cpu() if isinstance(each, torch.Tensor) else each for each in given]
    return Call([private(each) for each in outputs], given)
