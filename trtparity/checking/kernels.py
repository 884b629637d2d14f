"""The builder's plan as the report gives it: each kernel with its nodes, its types and its bytes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from trtparity._host.kernel_plan import Operand, PlannedKernel
from trtparity._host.layers import layer_type
from trtparity._host.offline import Partition
from trtparity.report import Kernel

Shape = Sequence[int]

_MULTIPLYING = {"MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION", "ATTENTION_INPUT", "ATTENTION_OUTPUT"}


def has_dynamic_sizes(partition: Partition) -> bool:
    kernels = partition.plan.kernels if partition.plan else ()
    return any(-1 in each.shape for kernel in kernels for each in (*kernel.inputs, *kernel.outputs))


def kernels_of(partition: Partition) -> Iterator[Kernel]:
    """Dynamic sizes are counted as in `partition.shapes`."""
    layers = [(node, layer) for node, made in partition.layers.items() for layer in made]
    counts: dict[str, int] = {}
    for kernel in partition.plan.kernels if partition.plan else ():
        own = [layers[index] for index in kernel.layers if index < len(layers)]
        elements = _elements(kernel, [layer for _, layer in own], partition.shapes or {}, counts)
        moved = sum(count * each.bits // 8 for each, count in elements if count is not None)
        yield Kernel(
            kernel.name,
            kernel.kind,
            [each.type for each in (*kernel.inputs, *kernel.constants)],
            [each.type for each in kernel.outputs],
            None if any(count is None for _, count in elements) else moved,
            list(dict.fromkeys(node.name for node, _ in own)),
            partition.name,
        )


def multiplying_kernels(partition: Partition) -> dict[str, list[PlannedKernel]]:
    """For each node, the kernels that do the multiply-adds of its matmul, convolution or attention."""
    layers = [(node, layer) for node, made in partition.layers.items() for layer in made]
    found: dict[str, list[PlannedKernel]] = {}
    for kernel in partition.plan.kernels if partition.plan else ():
        # The others that carry such a layer's label only prepare its operands, or scale its result.
        if kernel.kind not in ("kgen", "runtime_function") or "mha" in kernel.name:
            own = (layers[index] for index in kernel.layers if index < len(layers))
            for name in {node.name for node, layer in own if layer_type(layer) in _MULTIPLYING}:
                found.setdefault(name, []).append(kernel)
    return found


def _elements(
    kernel: PlannedKernel, layers: list[Any], shapes: dict[str, Shape], counts: dict[str, int]
) -> list[tuple[Operand, int | None]]:
    """`counts` keeps what earlier kernels wrote, by name."""

    def known(tensors: Iterable[Any]) -> list[Shape]:
        return [shapes[each.name] for each in tensors if each is not None and each.name in shapes]

    read = known(layer.get_input(i) for layer in layers for i in range(layer.num_inputs))
    written = known(layer.get_output(i) for layer in reversed(layers) for i in range(layer.num_outputs))
    products = known(layer.get_output(0) for layer in layers if layer_type(layer) == "MATRIX_MULTIPLY")
    if len(products) > 1 and all(products):  # matmuls on one input become one, side by side or stacked
        first = products[0]
        written = [(*first[:-1], sum(each[-1] for each in products)), (len(products), *first), *written]

    def counted(operand: Operand, near: list[Shape]) -> tuple[Operand, int | None]:
        if -1 not in operand.shape:
            return operand, math.prod(operand.shape)
        near = [*known([operand]), *near]
        count = counts.get(operand.name) or _count_among(operand.shape, near, shapes.values())
        if count is not None:
            counts[operand.name] = count
        return operand, count

    return [
        *(counted(each, [*read, *written]) for each in (*kernel.inputs, *kernel.constants)),
        *(counted(each, [*written, *read]) for each in kernel.outputs),
    ]


def _count_among(planned: Shape, near: list[Shape], others: Iterable[Shape]) -> int | None:
    """The plan renames, reshapes and transposes the network's tensors, but keeps their static sizes."""
    static = Counter(size for size in planned if size not in (1, -1))
    dynamic, product = planned.count(-1), math.prod(static.elements())

    def has_its_sizes(shape: Shape) -> bool:
        return static <= Counter(shape)

    def has_no_more(shape: Shape) -> bool:
        return has_its_sizes(shape) and sum(size != 1 for size in shape) - static.total() <= dynamic

    def divides(shape: Shape) -> bool:
        return not product or math.prod(shape) % product == 0

    for shapes, fits in ((near, has_no_more), (near, has_its_sizes), (near, divides), (others, has_no_more)):
        if (shape := next(filter(fits, shapes), None)) is not None:
            return math.prod(shape)
    return None
