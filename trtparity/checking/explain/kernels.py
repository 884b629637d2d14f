"""The builder's plan as the report gives it: each kernel with its nodes, its types and its bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch.fx import Node

from trtparity._host.builder.kernel_plan import PlannedKernel
from trtparity._host.builder.layers import layer_type
from trtparity._host.engines.offline import Partition
from trtparity.checking.explain.kernel_sizes import KernelSizes
from trtparity.checking.explain.kernel_work import MULTIPLYING, multiply_adds, touched
from trtparity.checking.explain.layer_report import layer_reports
from trtparity.checking.explain.unfused_attention import unfused_attention_warnings
from trtparity.checking.running.compiled import Compiled
from trtparity.graph.cost import estimated_time
from trtparity.graph.layers import is_sum_of_products
from trtparity.graph.marks import WARNINGS
from trtparity.report import Kernel, Profile, Report


def describe_plan(report: Report, compiled: Compiled, inputs: Sequence[Any], profile: int = 0) -> None:
    """Fills in the report's kernels, layers and warnings."""
    plan = plan_at(compiled, inputs, profile)
    report.kernels, report.bytes_moved, report.multiply_adds = (
        plan.kernels,
        plan.bytes_moved,
        plan.multiply_adds,
    )
    multiplying: dict[str, list[PlannedKernel]] = {}
    if built := _planned(compiled):
        report.activation_bytes = total([each.plan and each.plan.activation_bytes for each in built])
        for name, kernel in (pair for each in built for pair in _multiplying_kernels(each, profile)):
            multiplying.setdefault(name, []).append(kernel)
    report.layers, report.warnings = layer_reports(compiled.lowered, report.nodes, multiplying)
    report.warnings += unfused_attention_warnings(compiled.lowered, report.kernels)
    if unknown := next((each for each in report.kernels if each.bytes_moved is None), None):
        report.notes.append(_why_unknown(unknown, compiled.may_run))
    report.warnings += compiled.lowered[-1].meta.get(WARNINGS, ())


def _why_unknown(kernel: Kernel, has_run: bool) -> str:
    if not has_run:
        return (
            "the bytes moved are unknown, since the plan leaves dynamic sizes open and the model was not run"
        )
    place = f'the kernel of node "{kernel.nodes[0]}"' if kernel.nodes else f'the kernel "{kernel.name}"'
    return (
        f"the bytes moved are unknown, since {place} has a dynamic tensor that the network does not have; "
        "a check with static shapes gives them"
    )


def plan_at(compiled: Compiled, inputs: Sequence[Any], profile: int = 0) -> Profile:
    """The builder's plan at these inputs. It has no kernels if this TensorRT does not report them."""
    built = _planned(compiled)
    if compiled.may_run and (dynamic := list(filter(_has_dynamic_sizes, built))):
        for partition in dynamic:
            partition.shapes = {}
        with suppress(Exception):  # the sizes stay unknown, and the comparison reports what failed
            compiled.run(inputs)
    kernels = [kernel for each in built for kernel in kernels_of(each, profile)]
    work = sum((Counter(each.multiply_adds) for each in kernels), Counter[str]())
    return Profile({}, kernels, total([each.bytes_moved for each in kernels]) if built else None, dict(work))


def estimated_time_of(kernels: Sequence[Kernel]) -> float | None:
    """In the time of one byte; None where a kernel's bytes are unknown."""
    if not kernels or any(each.bytes_moved is None for each in kernels):
        return None
    return sum(
        max(
            each.bytes_moved or 0,
            sum(estimated_time(0, count, kind) for kind, count in each.multiply_adds.items()),
        )
        for each in kernels
    )


def total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _planned(compiled: Compiled) -> list[Partition]:
    built = [each for each in compiled.partitions if each.error is None]
    return built if all(each.plan for each in built) else []


def _kernels(partition: Partition, profile: int) -> list[PlannedKernel]:
    """An engine with static inputs has one profile, whatever the others have."""
    kernels = partition.plan.kernels if partition.plan else []
    return [each for each in kernels if each.profile == profile] or kernels


def _layers(partition: Partition) -> list[tuple[Node, Any]]:
    """In the network's order."""
    return [(node, layer) for node, made in partition.layers.items() for layer in made]


def _has_dynamic_sizes(partition: Partition) -> bool:
    return any(isinstance(spec.shape, dict) for spec in partition.inputs) or any(
        -1 in each.shape for kernel in _kernels(partition, 0) for each in kernel.tensors
    )


def kernels_of(partition: Partition, profile: int = 0) -> Iterator[Kernel]:
    nodes, layers = zip(*_layers(partition), strict=True)
    shapes = partition.shapes or {}
    sizes, work = KernelSizes(layers, shapes), multiply_adds(layers, _kernels(partition, profile), shapes)
    for kernel in _kernels(partition, profile):
        counts = zip(kernel.tensors, touched(kernel, sizes.elements(kernel), layers, shapes), strict=True)
        yield Kernel(
            kernel.name,
            kernel.kind,
            [each.type for each in (*kernel.inputs, *kernel.constants)],
            [each.type for each in kernel.outputs],
            total([count and count * each.bits // 8 for each, count in counts]),
            list(dict.fromkeys(nodes[index].name for index in kernel.layers)),
            partition.name,
            dict(+work[kernel.name]),
        )


def _multiplying_kernels(partition: Partition, profile: int) -> Iterator[tuple[str, PlannedKernel]]:
    """The name of each matmul, convolution and attention node, with each kernel that has a part in it."""
    layers = _layers(partition)
    for kernel in _kernels(partition, profile):
        own = (layers[index] for index in kernel.layers)
        for node, layer in own:
            if is_sum_of_products(node) or layer_type(layer) in MULTIPLYING:
                yield node.name, kernel
