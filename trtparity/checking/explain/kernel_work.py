"""What a planned kernel really does: the elements that it touches, and its multiply-adds."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from trtparity._host.builder.kernel_plan import PlannedKernel
from trtparity._host.builder.layers import inputs_of, layer_type
from trtparity._host.loading import tensorrt

Shapes = Mapping[str, Sequence[int]]
"""The actual shapes of a network's dynamic tensors, by name."""

MULTIPLYING = {"MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION", "ATTENTION_INPUT", "ATTENTION_OUTPUT"}
NARROW = ("fp4", "int4", "int8", "fp8")
"""FP8 is last, since FP4 has scales of that type."""
_UPDATES = {"SCATTER": 2, "KV_CACHE_UPDATE": 1}
"""Which input holds the new values."""
_FLOATS = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


def _shape(tensor: Any, shapes: Shapes) -> Sequence[int]:
    """An unknown size is 0."""
    try:
        return shapes[tensor.name] if tensor.name in shapes else [max(each, 0) for each in tensor.shape]
    except (RuntimeError, ValueError):  # TensorRT gives no shape where a scan's result is a size
        return [0]


def touched(
    kernel: PlannedKernel, counts: list[int | None], layers: Sequence[Any], shapes: Shapes
) -> list[int | None]:
    """Reduces `counts` to the elements touched. The plan counts all of a scatter's or gather's table."""

    def count(tensor: Any) -> int:
        return math.prod(_shape(tensor, shapes))

    own, names = [layers[index] for index in kernel.layers], [each.name for each in kernel.tensors]
    counts, first_output = list(counts), len(names) - len(kernel.outputs)
    new = {
        count(x.get_input(0)): count(x.get_input(_UPDATES[kind]))
        for x in own
        if (kind := layer_type(x)) in _UPDATES
    }
    for at, name in enumerate(names[:first_output]):
        if name in names[first_output:] and counts[at] in new:  # it is updated where it lies
            counts[at], counts[names.index(name, first_output)] = 0, new[counts[at] or 0]
    makers, whole = {layer.get_output(0).name: layer for layer in own}, set(range(first_output))
    uses = Counter(each.name for layer in own for each in inputs_of(layer))
    for gather in (each for each in own if layer_type(each) == "GATHER"):
        waiting = [table := gather.get_input(0)]
        rows, size = count(gather.get_output(0)), count(table)
        # The kernel dequantizes or computes only the rows that it gathers.
        while 0 < rows < size and waiting:
            if uses[(tensor := waiting.pop()).name] > 1:
                continue
            if (maker := makers.get(tensor.name)) is not None and maker.num_inputs:
                waiting += inputs_of(maker)
            elif (found := next((at for at in whole if counts[at] == count(tensor) > 1), None)) is not None:
                whole.remove(found)
                counts[found] = math.ceil(count(tensor) * rows / size)
    return counts


def multiply_adds(
    layers: Sequence[Any], kernels: Sequence[PlannedKernel], shapes: Shapes
) -> dict[str, Counter[str]]:
    """By kernel name and type. A kernel computes in a narrow type only where it reads both operands so."""
    work: dict[str, Counter[str]] = defaultdict(Counter)
    casts = {each.get_output(0).name: each.get_input(0) for each in layers if layer_type(each) == "CAST"}
    products = {each.get_output(0).name for each in layers if layer_type(each) == "ELEMENTWISE"}
    for index, layer in enumerate(layers):
        if (kind := layer_type(layer)) in MULTIPLYING and kind != "ATTENTION_OUTPUT":
            indices = {index, index + (kind == "ATTENTION_INPUT")}
            if own := [each for each in kernels if indices.intersection(each.layers)]:  # or it was folded
                kernel = max(own, key=lambda each: each.multiplies)
                types = Counter(each.type for each in (*kernel.inputs, *kernel.constants))
                narrow = (each for each in NARROW if types[each] > 1 and kernel.multiplies)
                dtype = layer.get_input(0).dtype.name
                if all(casts.get(each.name, each).dtype.name == "HALF" for each in inputs_of(layer)[:2]):
                    dtype = "HALF"  # casts of both factors only ask for sums in fp32
                work[kernel.name][next(narrow, _FLOATS.get(dtype, dtype.lower()))] += _products(
                    kind, layer, shapes
                )
        elif kind == "REDUCE" and layer.get_input(0).name in products:  # a matmul as a sum of products
            own = [each for each in kernels if index in each.layers]
            if any(each.type in NARROW for kernel in own for each in kernel.constants):
                work[own[0].name]["float32"] += math.prod(_shape(layer.get_input(0), shapes))
    return work


def _products(kind: str, layer: Any, shapes: Shapes) -> int:
    x, *others = (_shape(each, shapes) for each in inputs_of(layer))
    if kind == "ATTENTION_INPUT":
        return math.prod(x[:-1]) * others[0][-2] * (x[-1] + others[1][-1])
    trt, result = tensorrt(), _shape(layer.get_output(0), shapes)
    if kind == "MATRIX_MULTIPLY":
        layer.__class__ = trt.IMatrixMultiplyLayer  # the bindings' way to downcast
        return math.prod(result) * x[-2 if layer.op0.name == "TRANSPOSE" else -1]
    layer.__class__ = trt.IConvolutionLayer if kind == "CONVOLUTION" else trt.IDeconvolutionLayer
    places, channels = (result, x[1]) if kind == "CONVOLUTION" else (x, result[1])
    return math.prod(places) * channels // layer.num_groups * math.prod(layer.kernel_size_nd)
