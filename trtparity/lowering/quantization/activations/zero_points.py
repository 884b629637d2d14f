"""Brings affine and dynamic activations onto narrow kernels, which take one constant scale and no zero point.

A layer is linear in its input, so it can run on the bare codes: `layer((q - z) * s)` is
`(layer(q) - z * sum(weight)) * s`. That keeps eager's values if:

1. The scale is the same along the summed axes, and eager does not round its product to a third type.
2. The two terms cancel exactly. So they are whole numbers that fp32 holds: with a zero point the layer runs
   on the weight's bare codes too, and both scales come afterwards.
3. Padding holds the zero point.

A transposed convolution has another offset at each phase of its stride, and is left as it is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.graph.layers import is_convolution
from trtparity.graph.nodes import value_of
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization.canonical import Dequantize, Quantize, is_sound
from trtparity.lowering.quantization.weights.narrow_weight import NarrowWeight, narrow_weight
from trtparity.lowering.quantization.weights.weighted_layer import WeightedLayer
from trtparity.lowering.rewriter.context import Lowering
from trtparity.quant import DEQUANTIZE, HALVES, QUANTIZE, Rounding
from trtparity.quant.blocks import blocked_axes, varying_axes

_PAD = torch.ops.aten.constant_pad_nd.default
_KERNELS = {"int8": "int8", "uint8": "int8", "fp8": "fp8"}


def move_zero_points_after_layers(graph: Lowering) -> None:
    for layer in filter(None, map(WeightedLayer.of, list(graph.gm.graph.nodes))):
        source, views = behind_views(layer.input)
        if source.target is not DEQUANTIZE:
            continue
        move = _Move(graph, layer, source, views, Dequantize.of(source.args))
        if move.is_exact() and move.reaches_a_kernel() and move.cancels_exactly():
            result = move.after_the_layer()
            graph.replace(layer.node, graph.emit(layer.node, Tensor.to, result, value_of(layer.node).dtype))


@dataclass
class _Move:
    graph: Lowering
    layer: WeightedLayer
    source: Node
    """The dequantize behind the layer's input, `views` being the way from it."""
    views: list[Node]
    op: Dequantize

    @property
    def centre(self) -> int:
        """The zero point that TensorRT's signed codes imply."""
        return 128 if self.op.format.name == "uint8" else 0

    def is_static(self, op: Quantize | Dequantize) -> bool:
        return all(
            p is None or (self.graph.constants.is_foldable(p) and value_of(p).numel() == 1) for p in op[1:3]
        )

    def value(self, parameter: Node | None) -> Any:
        return None if parameter is None else self.graph.constants.value(parameter)

    def is_exact(self) -> bool:
        """Whether there is something to move, and moving it keeps the layer's meaning."""
        op, constants, padded = self.op, self.graph.constants, any(self.layer.padding)
        product = value_of(op.scale).dtype
        if op.format.name not in _KERNELS or constants.is_known(op.codes):
            return False
        if (product in HALVES and product != op.dtype) or product.itemsize == 1:
            return False  # the rounding of the product would be lost
        if self.is_static(op):
            zero_point = float(self.value(op.zero_point) or 0)
            is_code = (
                op.format.is_integer and zero_point.is_integer() and op.format.holds(zero_point, zero_point)
            )
            return zero_point != self.centre and is_sound(self.value(op.scale)) and (is_code or not padded)
        if product == torch.float64 and not constants.is_foldable(op.scale):
            return False
        data, shapes = value_of(self.source).shape, [value_of(p).shape for p in op[1:3] if p is not None]
        if varying := {axis for shape in shapes for axis in varying_axes(shape)}:
            per_token = len(data) - 1 not in varying and not any(blocked_axes(data, each) for each in shapes)
            return per_token and not self.views and not is_convolution(self.layer.node)
        return not padded or (op.zero_point is None and not self.centre)

    def reaches_a_kernel(self) -> bool:
        kernel, weight = _KERNELS[self.op.format.name], self.layer.weight
        stored, _ = behind_views(weight)
        if not self.graph.constants.is_known(weight) or value_of(weight).dtype == torch.float64:
            return False
        if stored.target is DEQUANTIZE:
            op = Dequantize.of(stored.args)
            scale = value_of(op.scale).shape
            in_blocks = len(varying_axes(scale)) > 1 or blocked_axes(value_of(stored).shape, scale)
            if op.format.name != kernel or in_blocks:
                return False
        elif not self.graph.constants.is_foldable(weight):
            return False
        return not is_convolution(self.layer.node) or capabilities.has(f"{kernel}_convolution")

    @property
    def has_offset(self) -> bool:
        return self.op.zero_point is not None or bool(self.centre)

    @cached_property
    def weight(self) -> NarrowWeight | None:
        """None unless it is codes with one scale for each output, and as precise as the layer."""
        weight, layer = narrow_weight(self.graph.constants, self.layer.weight), self.layer
        if weight is None or weight.has_offsets or not is_sound(weight.scale):
            return None
        is_precise = weight.roundings <= {value_of(layer.node).dtype, torch.float32, torch.float64}
        is_per_output = set(varying_axes(weight.scale.shape)).isdisjoint(layer.summed_axes)
        is_blocked = blocked_axes(weight.codes.shape, weight.scale.shape)
        return weight if is_precise and is_per_output and not is_blocked else None

    def cancels_exactly(self) -> bool:
        """Many weights of one sign make the offset so large that fp32 loses whole products beside it."""
        if not self.has_offset:
            return True
        if self.weight is None or not self.op.format.is_integer:
            return False
        offset = 128.0
        if self.op.zero_point is None or self.graph.constants.is_foldable(self.op.zero_point):
            zero_point = torch.as_tensor(0 if self.op.zero_point is None else self.value(self.op.zero_point))
            if zero_point.double().frac().any():
                return False
            offset = float((zero_point.double() - self.centre).abs().max())
        return offset * float(self._sums(self.weight).abs().max()) <= 2**23

    def after_the_layer(self) -> Node:
        graph, layer, op = self.graph, self.layer, self.op
        narrow = self.weight if self.has_offset else None
        unit = 1.0 if narrow is None else self._unit(narrow)

        def rescale(y: Tensor, bias: Tensor | None, scale: Tensor, zero_point: Tensor | None) -> Tensor:
            def aligned(parameter: Tensor) -> Tensor:
                is_single = self.views or self.is_static(op)
                return parameter.float().reshape([1] * y.dim()) if is_single else parameter.float()

            if narrow is not None:
                offset = self.centre - (0 if zero_point is None else aligned(zero_point))
                # RTX 1.7 fails on a 1-D convolution if its result is divided by `unit` first.
                y = y + offset * layer.per_output(self._sums(narrow).float() * unit)
                y = y * layer.per_output(narrow.scale.float().flatten() / unit)
            y = y / aligned(scale) if op.divide else y * aligned(scale)
            return y if bias is None else y + layer.per_output(bias.float())

        if any(layer.padding) and self.has_offset:
            x = self._bare(self._padded_codes())
        else:
            x = self._bare(graph.replay(layer.node, op.codes, self.views))
            x = graph.call(layer.node, _PAD, x, layer.padding, 0.0) if any(layer.padding) else x
        weight = self._float32_weight() if narrow is None else self._bare_weight(narrow, unit)
        return graph.emit(layer.node, rescale, layer.unpadded(graph, x, weight), layer.bias, *op[1:3])

    def _sums(self, weight: NarrowWeight) -> Tensor:
        return weight.codes.sum(self.layer.summed_axes, dtype=torch.int64)

    def _unit(self, weight: NarrowWeight) -> float:
        """A scale that rounds nothing, and leaves the sums near their real size. The builder drops a 1."""
        step = float(self.value(self.op.scale)) if self.is_static(self.op) and not self.op.divide else 1.0
        return float(2.0 ** min(max(math.floor(math.log2(step * float(weight.scale.min()))), -64), -1))

    def _bare_weight(self, weight: NarrowWeight, unit: float) -> Node:
        """From the weight's own dequantize, so that codes which several layers share are stored once."""
        op, (_, views) = Dequantize.of(weight.source.args), behind_views(self.layer.weight)
        shape = [1] * value_of(weight.source).dim()
        scale = self.graph.emit(self.layer.node, lambda: torch.full(shape, unit, device=weight.codes.device))
        op = op._replace(scale=scale, zero_point=None, dtype=torch.float32, divide=False)
        return self.graph.replay(self.layer.node, self._add(DEQUANTIZE, op, weight.source), views)

    def _number(self, value: float, dtype: torch.dtype = torch.float32) -> Node:
        like = value_of(self.layer.input)
        return self.graph.emit(
            self.layer.node, lambda: torch.full([1] * like.dim(), value, dtype=dtype, device=like.device)
        )

    def _add(self, target: Any, op: Quantize | Dequantize, stands_for: Node) -> Node:
        with self.graph.gm.graph.inserting_before(self.layer.node):
            return self.graph.add(stands_for, target, op.args(), {})

    def _bare(self, codes: Node) -> Node:
        centre = self._number(self.centre) if self.centre else None
        op = Dequantize(codes, self._number(1.0), centre, self.op.format, torch.float32, False)
        return self._add(DEQUANTIZE, op, self.source)

    def _padded_codes(self) -> Node:
        """Pads the floats with 0 and quantizes them, so that the border holds the zero point."""
        graph, layer, op = self.graph, self.layer, self.op
        if op.codes.target is QUANTIZE and self._quantizes_zero_to_zero_point(Quantize.of(op.codes.args)):
            writer, stands_for = Quantize.of(op.codes.args), op.codes
        else:
            floats = self._add(DEQUANTIZE, op._replace(dtype=torch.float32), self.source)
            rule = Rounding(scaling="multiply" if op.divide else "divide")
            writer, stands_for = (
                Quantize(floats, *op[1:4], op.format.lowest, op.format.highest, rule),
                self.source,
            )
        x = graph.call(layer.node, _PAD, graph.replay(layer.node, writer.x, self.views), layer.padding, 0.0)
        scale, zero_point = (p and self._number(self.value(p).item(), value_of(p).dtype) for p in writer[1:3])
        return self._add(QUANTIZE, writer._replace(x=x, scale=scale, zero_point=zero_point), stands_for)

    def _quantizes_zero_to_zero_point(self, op: Quantize) -> bool:
        if not self.is_static(op) or not is_sound(scale := self.value(op.scale)):
            return False
        zero = op._replace(x=torch.zeros_like(scale), scale=scale, zero_point=self.value(op.zero_point))
        return float(QUANTIZE(*zero.args())) == float(self.value(self.op.zero_point) or 0)

    def _float32_weight(self) -> Node:
        graph, node, weight = self.graph, self.layer.node, self.layer.weight
        stored, views = behind_views(weight)
        if value_of(weight).dtype == torch.float32 or stored.target is not DEQUANTIZE:
            return graph.emit(node, Tensor.float, weight)
        op = Dequantize.of(stored.args)
        op = op._replace(scale=graph.emit(node, Tensor.float, op.scale), dtype=torch.float32)
        return graph.replay(node, self._add(DEQUANTIZE, op, stored), views)
