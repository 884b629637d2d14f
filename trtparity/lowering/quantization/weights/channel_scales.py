"""Applies a weight's scale per channel after a 16-bit layer that is quantized on both operands.

With such scales in the DQ, the kernel writes fp32 and another kernel scales that. With one scale for the
whole weight it writes 16 bits, and the channels' scales join the pointwise ops that follow.

That keeps eager's values if:

1. The weight has one scale for each output and no offset, and eager rounds it to no third type.
2. The one scale is a power of two, at which no input can make the layer overflow.
3. The layer's result underflows no sooner than eager's does.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from trtparity.graph.layers import is_convolution
from trtparity.graph.marks import RECIPE
from trtparity.graph.nodes import value_of
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization import fusion
from trtparity.lowering.quantization.canonical import Dequantize, Recipe
from trtparity.lowering.quantization.weights.narrow_weight import narrow_weight
from trtparity.lowering.quantization.weights.weight_kernels import may_rebuild
from trtparity.lowering.quantization.weights.weighted_layer import WeightedLayer
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, HALVES, dequantize
from trtparity.quant.blocks import varying_axes

_EXPONENTS = range(-14, 8)
"""Of the powers of two whose product with any code of a byte is exact in fp16."""


def move_channel_scales_after_layers(graph: Lowering) -> None:
    if graph.options.exact_rounding:
        return
    nodes = list(graph.gm.graph.nodes)
    native = fusion.native_operands(graph.constants, nodes)
    for layer in filter(None, map(WeightedLayer.of, nodes)):
        sources = [behind_views(each)[0] for each in (layer.input, layer.weight)]
        is_native = all(
            each in native and each.target is DEQUANTIZE and not native[each].block for each in sources
        )
        if is_native and value_of(layer.node).dtype in HALVES and may_rebuild(graph, layer.node):
            _move(graph, layer)


def _move(graph: Lowering, layer: WeightedLayer) -> None:
    node, dtype, constants = layer.node, value_of(layer.node).dtype, graph.constants
    x, weight = Dequantize.of(behind_views(layer.input)[0].args), narrow_weight(constants, layer.weight)
    if weight is None or weight.offset is not None or constants.is_known(x.codes):
        return
    steps = constants.value(x.scale).double()
    step = float((1 / steps if x.divide else steps).max())
    outputs = [axis for axis in range(weight.codes.dim()) if axis not in layer.summed_axes]
    per_output = weight.scale.numel() == weight.codes.shape[outputs[0]]
    if (
        varying_axes(weight.scale.shape) != outputs
        or not per_output
        or not weight.roundings <= {dtype, torch.float32}
    ):
        return
    # The largest power of two at which no input can make the layer overflow.
    largest = step * -weight.format.lowest * float(weight.codes.float().abs().sum(layer.summed_axes).max())
    if not 0 < largest < math.inf:
        return
    exponent = min(math.floor(math.log2(torch.finfo(torch.float16).max / largest)), _EXPONENTS[-1])
    if exponent not in _EXPONENTS:
        return
    common = torch.full([1] * weight.codes.dim(), 2.0**exponent, device=weight.codes.device)
    factors = layer.per_output(weight.scale.float().flatten() / 2.0**exponent)
    least_product = float(steps.reciprocal().min() if x.divide else steps.min()) * 2.0**exponent
    least_product *= 1 if weight.format.is_integer else float(weight.format.magnitudes()[1]) ** 2
    if least_product < torch.finfo(dtype).tiny and factors.max() > 1:
        return

    def scaled(y: Tensor, bias: Tensor | None) -> Tensor:
        y = y.float() * factors
        return (
            y if bias is None else y + (layer.per_output(bias) if is_convolution(node) else bias).float()
        ).to(dtype)

    values = graph.emit(weight.source, lambda: dequantize(weight.codes.contiguous(), common, dtype=dtype))
    values.meta[RECIPE] = Recipe("layer", weight.format.name)
    product = layer.without_bias(graph, values)
    graph.replace(node, graph.emit(node, scaled, product, layer.bias))
    product.name = node.name
