"""The builder's plan as the report gives it: each kernel with its nodes, its types and its bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch.fx import Node

from trtparity._host.kernel_plan import PlannedKernel
from trtparity._host.layers import layer_type
from trtparity._host.offline import Partition
from trtparity.checking.explain.kernel_sizes import KernelSizes
from trtparity.checking.explain.layer_report import layer_reports
from trtparity.checking.running.compiled import Compiled
from trtparity.report import Kernel, Report

_MULTIPLYING = {"MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION", "ATTENTION_INPUT", "ATTENTION_OUTPUT"}


def describe_plan(report: Report, compiled: Compiled, inputs: Sequence[Any]) -> None:
    """Fills in the report's kernels, layers and warnings."""
    built = [each for each in compiled.partitions if each.error is None]
    plans = [each.plan for each in built if each.plan]
    multiplying: dict[str, list[PlannedKernel]] = {}
    if plans and len(plans) == len(built):
        if dynamic := list(filter(_has_dynamic_sizes, built)):
            for partition in dynamic:
                partition.shapes = {}
            with suppress(Exception):  # the sizes stay unknown, and the comparison reports what failed
                compiled.run(inputs)
        report.kernels = [kernel for each in built for kernel in kernels_of(each)]
        report.bytes_moved = total([kernel.bytes_moved for kernel in report.kernels])
        report.activation_bytes = total([plan.activation_bytes for plan in plans])
        for name, kernel in (pair for each in built for pair in _multiplying_kernels(each)):
            multiplying.setdefault(name, []).append(kernel)
    report.layers, report.warnings = layer_reports(compiled.lowered, report.nodes, multiplying)


def total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _kernels(partition: Partition) -> list[PlannedKernel]:
    return partition.plan.kernels if partition.plan else []


def _layers(partition: Partition) -> list[tuple[Node, Any]]:
    """In the network's order."""
    return [(node, layer) for node, made in partition.layers.items() for layer in made]


def _has_dynamic_sizes(partition: Partition) -> bool:
    return any(-1 in each.shape for kernel in _kernels(partition) for each in kernel.tensors)


def kernels_of(partition: Partition) -> Iterator[Kernel]:
    layers = _layers(partition)
    sizes = KernelSizes([layer for _, layer in layers], partition.shapes or {})
    for kernel in _kernels(partition):
        counts = zip(kernel.tensors, sizes.elements(kernel), strict=True)
        yield Kernel(
            kernel.name,
            kernel.kind,
            [each.type for each in (*kernel.inputs, *kernel.constants)],
            [each.type for each in kernel.outputs],
            total([count and count * each.bits // 8 for each, count in counts]),
            list(dict.fromkeys(layers[index][0].name for index in kernel.layers)),
            partition.name,
        )


def _multiplying_kernels(partition: Partition) -> Iterator[tuple[str, PlannedKernel]]:
    """The name of each matmul, convolution and attention node, with each kernel that has a part in it."""
    layers = _layers(partition)
    for kernel in _kernels(partition):
        own = (layers[index] for index in kernel.layers)
        yield from ((node.name, kernel) for node, layer in own if layer_type(layer) in _MULTIPLYING)
