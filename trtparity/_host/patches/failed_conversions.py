"""Partitions again when a node fails to convert or to build. Torch-TensorRT would end the compile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from torch.fx import GraphModule, Node

from trtparity._host.engines.offline import Partition
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


class Fault(NamedTuple):
    node: Node
    """In the partition's own copy of the graph."""
    message: str


class Recovery(Protocol):
    """Serves one compile."""

    def hold_back(self, fault: Fault, settings: Any) -> bool:
        """Whether the compile can start over with more nodes in PyTorch."""

    def restore(self) -> None:
        """Undoes what the failed attempt did to the graph."""

    def note_built(self, partition: GraphModule) -> None: ...

    def finish(self) -> None: ...


class _StartOver(Exception):
    pass


def compile_recovering(attempt: Callable[[], GraphModule], recovery: Recovery) -> GraphModule:
    compiler, interpreter = (
        upstream("dynamo._compiler"),
        upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter"),
    )
    convert, stock_run = compiler.convert_module, interpreter.run
    evaluated: list[Partition] = getattr(convert, "partitions", [])  # under `without_gpu`
    earlier = len(evaluated)

    def convert_module(source: GraphModule, inputs: Sequence[Any], settings: Any, **more: Any) -> Any:
        def start_over_without_the_fault_of(partition: Partition) -> None:
            node = partition.failed_node
            if node is not None and recovery.hold_back(Fault(node, str(partition.error)), settings):
                raise _StartOver

        count = len(evaluated)
        try:
            module = convert(source, inputs, settings=settings, **more)
        except Exception:
            if not settings.require_full_compilation:
                failed = evaluated[count:] or [_built_again(source, inputs, settings)]
                start_over_without_the_fault_of(failed[0])
            raise
        if isinstance(module, Partition) and not settings.require_full_compilation:
            start_over_without_the_fault_of(module)  # it keeps its error under `check`
        return module

    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock_run(self, *args, **kwargs)
        recovery.note_built(self.module)
        return result

    with replaced(compiler, "convert_module", convert_module), replaced(interpreter, "run", run):
        while True:
            with suppress(_StartOver):
                module = attempt()
                recovery.finish()
                return module
            del evaluated[earlier:]
            recovery.restore()


def _built_again(source: GraphModule, inputs: Sequence[Any], settings: Any) -> Partition:
    """This time noting each node's layers, which a compile that succeeds need not pay for."""
    partition = Partition("", source)
    try:
        partition.build(source, inputs, settings)
    except Exception as error:
        partition.error = error
    return partition
