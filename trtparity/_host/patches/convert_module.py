"""Wraps the step in which one partition becomes an engine, while a compile runs.

When a node fails to convert or to build, Torch-TensorRT ends the compile. Here, the compile starts over with
that node in PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from torch.fx import GraphModule, Node

from trtparity._host.call.bindings import EngineBindings, leaves_shapes_untested
from trtparity._host.call.input_shapes import RequireShapes
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


class Fault(NamedTuple):
    node: Node
    """In the partition's own copy of the graph."""
    message: str


class Recovery(Protocol):
    """Serves one compile."""

    def find_fault(self, partition: GraphModule, inputs: Sequence[Any], settings: Any) -> Fault | None:
        """For a partition that Torch-TensorRT failed to build. None if no single node is the cause."""

    def hold_back(self, fault: Fault, settings: Any) -> bool:
        """Whether the compile can start over with more nodes in PyTorch."""

    def restore(self) -> None:
        """Undoes what the failed attempt did to the graph."""

    def note_built(self, partition: GraphModule) -> None: ...

    def finish(self) -> None: ...


class StartOver(Exception):
    """Ends an attempt at a compile, after more nodes were assigned to PyTorch."""


_state = SimpleNamespace(partitions=[])


@contextmanager
def building_with(build: Callable[..., Any], partitions: list[Any]) -> Iterator[None]:
    """For `check` and `without_gpu`, also with the plugin off: `build` takes the place of `convert_module`.

    `build` appends a `Partition` to `partitions`. A compile that starts over removes its own again.
    """
    with (
        replaced(upstream("dynamo._compiler"), "convert_module", build),
        replaced(_state, "partitions", partitions),
    ):
        yield


@contextmanager
def patch(bindings: EngineBindings, recovery: Recovery) -> Iterator[None]:
    """For one attempt at a compile."""
    compiler = upstream("dynamo._compiler")
    interpreter = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    stock_convert, stock_run = compiler.convert_module, interpreter.run
    partitions = _state.partitions
    before_the_attempt = len(partitions)

    def convert_module(
        source: GraphModule, inputs: Sequence[Any], settings: Any, name: str, **more: Any
    ) -> Any:
        inputs, count = bindings.prepare(name, source, inputs, settings), len(partitions)
        may_start_over = not settings.require_full_compilation
        try:
            engine = stock_convert(source, inputs, settings=settings, name=name, **more)
        except Exception:
            if may_start_over:
                is_known = len(partitions) > count
                fault = partitions[-1].fault if is_known else recovery.find_fault(source, inputs, settings)
                start_over_without(fault, settings)
            raise
        if may_start_over and len(partitions) > count:  # under `check`, a failed partition does not raise
            start_over_without(engine.fault, settings)
        if leaves_shapes_untested(settings) and len(partitions) == count:
            engine.register_forward_pre_hook(RequireShapes(inputs))
        return engine

    def start_over_without(fault: Fault | None, settings: Any) -> None:
        if fault is not None and recovery.hold_back(fault, settings):
            del partitions[before_the_attempt:]
            raise StartOver

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock_run(self, *args, **kwargs)
        recovery.note_built(self.module)
        return result

    with replaced(compiler, "convert_module", convert_module), replaced(interpreter, "run", run):
        yield
