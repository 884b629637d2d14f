"""`build`: a check that keeps its engine."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from trtparity._host import compiling
from trtparity._host.offline import Partition
from trtparity.checking import check
from trtparity.checking.explain.outcomes import is_bookkeeping
from trtparity.checking.running.compiled import Compiled
from trtparity.converters.net import TYPE_NAMES
from trtparity.graph.nodes import dtype_name
from trtparity.report import Binding, Failure, Report, text

_DTYPE_NAMES = {name: dtype_name(dtype) for dtype, name in TYPE_NAMES.items()}


class BuildError(RuntimeError):
    """The model failed its check, or is not one engine."""

    def __init__(self, report: Report) -> None:
        super().__init__(f"there is no engine to ship\n{report}")
        self.report = report


def build(
    model: torch.nn.Module | ExportedProgram | Callable[..., Any], args: tuple[Any, ...], **options: Any
) -> bytes:
    """Checks `model`, and returns the very engine that passed, serialized for TensorRT's own runtime.

    `options` are those of `check`, such as `gpu="8.6"` and `dynamic_shapes`; `min_block_size` defaults to 1.
    Raises `BuildError`, which holds the report, unless the model is one engine that matches eager.
    """
    report, engine = checked_engine(model, args, **options)
    if engine is None:
        raise BuildError(report)
    if node := report.first_overflow:
        warnings.warn(f"{node.op} {text.place(node)} overflows: {node.reason}", RuntimeWarning, stacklevel=2)
    return engine


def checked_engine(model: Any, args: tuple[Any, ...], **options: Any) -> tuple[Report, bytes | None]:
    compiled = Compiled(to_ship=True)
    report = check(model, args, _compiled=compiled, **{"min_block_size": 1, **options})
    if not (report.failures or report.differences) and (obstacle := _obstacle(report, compiled)):
        report.failures.append(Failure("build", obstacle))
    if not report.ok:
        return report, None
    (partition,) = compiled.partitions
    report.bindings = list(_bindings(partition))
    report.notes += _notes(compiled, partition)
    return report, bytes(partition.engine)


def _around(compiled: Compiled) -> list[Node]:
    """What Torch-TensorRT's module computes beside its engine."""
    nodes = compiled.module.graph.nodes if isinstance(compiled.module, GraphModule) else ()
    return [node for node in nodes if node.op == "call_function" and not is_bookkeeping(node)]


def _obstacle(report: Report, compiled: Compiled) -> str | None:
    """Why the engine alone would not be the model."""
    refused = sum(node.outcome == "refused" for node in report.nodes)
    if refused or report.engines != 1:
        parts = f"{text.counted(report.engines, 'engine')} and {text.counted(refused, 'node')} in PyTorch"
        return (
            f"a file holds one engine, but the model is {parts}; change those nodes, or compile it with "
            "Torch-TensorRT, which runs them beside its engines"
        )
    (partition,) = compiled.partitions
    inside = {node.name for node in partition.nodes if node.op != "placeholder"}
    results, _ = compiled.signature.outputs(compiled.lowered[0].graph)
    in_place = {name for name, _ in partition.aliased_io.values()}
    copies = (
        compiled.module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        if isinstance(compiled.module, GraphModule)
        else ()
    )
    if len(in_place) < len(copies) or compiling.dropped_writes(compiled.module):
        written = [*(str(node.args[0].target) for node in copies), *compiling.dropped_writes(compiled.module)]
        return (
            f"the model writes to {', '.join(written)}, which the engine alone does not; take such state "
            "as an input, and return its new value"
        )
    for index, output in enumerate(results):
        if not isinstance(output, Node) or output.name not in inside:
            return f"output {index} is a constant or an input, which the engine does not return; leave it out"
    return None


def _bindings(partition: Partition) -> Iterator[Binding]:
    network = partition.network
    for index, spec in enumerate(partition.inputs):
        tensor, ranges = network.get_input(index), spec.shape if isinstance(spec.shape, dict) else {}
        ends = (list(ranges.get(each, ())) for each in ("min_shape", "max_shape"))
        yield Binding(tensor.name, "input", _DTYPE_NAMES[tensor.dtype.name], list(tensor.shape), *ends)
    for tensor in sorted(
        map(network.get_output, range(network.num_outputs)), key=lambda x: (len(x.name), x.name)
    ):
        yield Binding(tensor.name, "output", _DTYPE_NAMES[tensor.dtype.name], list(tensor.shape))


def _notes(compiled: Compiled, partition: Partition) -> Iterator[str]:
    """What Torch-TensorRT's module does around the engine, and is now up to its caller."""
    for node in compiled.module.graph.find_nodes(op="placeholder"):
        if isinstance(node.meta.get("val"), torch.Tensor) and not node.users:
            yield (
                f"the program never reads {node.name}, so the engine does not take it; "
                "torch.export also drops an argument whose example is another's very tensor"
            )
    results, _ = compiled.signature.outputs(compiled.lowered[0].graph)
    for index, output in enumerate(results):
        if (first := results.index(output)) != index:
            yield f"the model's output {index} is the engine's output{first} again"
    for output, (name, _) in partition.aliased_io.items():
        yield f"the engine updates {name} in place: bind {output} to its memory, and keep that between calls"
    if any(node.users for node in _around(compiled)):
        yield "some of the engine's inputs or outputs have another type than the model's; convert them"
