"""Brings affine and dynamic activations onto narrow kernels, which take one constant scale and no zero point.

A layer is linear in its input, so it can run on the bare codes: `layer((q - z) * s)` is
`layer(q * s) - s * z * sum(weight)`. The two terms cancel, so both stay in fp32 until they are joined.
A transposed convolution has another offset at each phase of its stride, and is left as it is.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity._host import capabilities
from trtparity.graph.layers import is_convolution
from trtparity.graph.marks import LOSSY, Lossy
from trtparity.graph.nodes import value_of
from trtparity.graph.views import behind_views
from trtparity.lowering.quantization.canonical import Dequantize, Quantize, is_sound
from trtparity.lowering.quantization.weighted_layer import WeightedLayer
from trtparity.lowering.rewriting import Rewriter
from trtparity.quant import DEQUANTIZE, HALVES, QUANTIZE, Rounding
from trtparity.quant.blocks import blocked_axes, varying_axes

_PAD = torch.ops.aten.constant_pad_nd.default
_KERNELS = {"int8": "int8", "uint8": "int8", "fp8": "fp8"}
_SUM_ROUNDING = 8 * torch.finfo(torch.float32).eps


def move_zero_points_into_biases(graph: Rewriter) -> None:
    for layer in filter(None, map(WeightedLayer.of, list(graph.gm.graph.nodes))):
        source, views = behind_views(layer.input)
        if source.target is not DEQUANTIZE:
            continue
        move = _Move(graph, layer, source, views, Dequantize.of(source.args))
        if move.is_exact() and move.reaches_a_kernel() and move.cancels_within_fp32():
            loss = move.loss()
            result = move.through_the_bias() if move.is_static(move.op) else move.after_the_layer()
            result.meta.update({LOSSY: loss} if loss else {})
            graph.replace(layer.node, graph.emit(layer.node, Tensor.to, result, value_of(layer.node).dtype))


@dataclass
class _Move:
    graph: Rewriter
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

    def cancels_within_fp32(self) -> bool:
        """Many weights of one sign make the offset so large that fp32 loses whole products beside it."""
        if self.op.zero_point is None and not self.centre:
            return True
        is_static = self.is_static(self.op)
        offset = abs(float(self.value(self.op.zero_point) or 0) - self.centre) if is_static else 128
        weight, axes = self.value(self.layer.weight), self.layer.summed_axes
        sums, step = weight.sum(axes, dtype=torch.float32), weight.abs().amax(axes).float() / 127
        return not bool((offset * sums.abs() > 2**23 * step).any())

    def loss(self) -> Lossy | None:
        """The sums round at the size of the bare codes, however small their result is."""
        op, axes = self.op, self.layer.summed_axes
        if op.zero_point is None and not self.centre:
            return None
        weight = self.value(self.layer.weight).float()
        sizes = 1.5 * torch.linalg.vector_norm(weight, dim=axes) + weight.sum(axes).abs()
        per_step = _SUM_ROUNDING * (op.format.highest - op.format.lowest) * self.layer.per_output(sizes)

        def bound(scale: Tensor) -> Tensor:
            steps = scale.float().reciprocal() if op.divide else scale.float()
            return per_step * steps.abs().nan_to_num(0, 0).max()

        reason = "the input's zero point went into the bias, and cancels there in fp32"
        if self.graph.constants.is_foldable(op.scale):
            known = bound(self.value(op.scale))
            return Lossy(reason, lambda *_: known)
        return Lossy(reason, lambda args, kwargs, result, scale: bound(scale), reads=(op.scale.name,))

    def through_the_bias(self) -> Node:
        graph, layer, op, weight = self.graph, self.layer, self.op, self._float32_weight()
        scale = self.value(op.scale).double()
        offset = (self.value(op.zero_point) or 0) - self.centre + torch.zeros_like(scale)
        correction = (
            -(offset / scale if op.divide else offset * scale).flatten() * self._sums(weight)
        ).float()
        bias = graph.emit(
            layer.node, lambda b: correction if b is None else b.float() + correction, layer.bias
        )
        codes = self._padded_codes() if any(layer.padding) else graph.replay(layer.node, op.codes, self.views)
        return layer.unpadded(graph, self._bare(codes, float(scale), op.divide), weight, bias)

    def after_the_layer(self) -> Node:
        """For scales that vary by token or are known only at run time."""
        graph, layer, op, weight = self.graph, self.layer, self.op, self._float32_weight()
        sums = layer.per_output(self._sums(weight).float())

        def rescale(y: Tensor, bias: Tensor | None, scale: Tensor, zero_point: Tensor | None) -> Tensor:
            def aligned(parameter: Tensor) -> Tensor:
                return parameter.float().reshape([1] * y.dim()) if self.views else parameter.float()

            def scaled(steps: Tensor) -> Tensor:
                return steps / aligned(scale) if op.divide else steps * aligned(scale)

            bias = None if bias is None else layer.per_output(bias.float())
            if zero_point is not None or self.centre:
                # One run-time bias: the builder would store each constant beside `y` at the size of `y`.
                shift = scaled((self.centre - (0 if zero_point is None else aligned(zero_point))) * sums)
                bias = shift if bias is None else shift + bias
            return scaled(y) if bias is None else scaled(y) + bias

        x = self._bare(graph.replay(layer.node, op.codes, self.views), 1.0, divide=False)
        x = graph.call(layer.node, _PAD, x, layer.padding, 0.0) if any(layer.padding) else x
        return graph.emit(layer.node, rescale, layer.unpadded(graph, x, weight, None), layer.bias, *op[1:3])

    def _sums(self, weight: Node) -> Tensor:
        return self.value(weight).sum(self.layer.summed_axes, dtype=torch.float64)

    def _number(self, value: float, dtype: torch.dtype = torch.float32) -> Node:
        like = value_of(self.layer.input)
        return self.graph.emit(
            self.layer.node, lambda: torch.full([1] * like.dim(), value, dtype=dtype, device=like.device)
        )

    def _add(self, target: Any, op: Quantize | Dequantize, stands_for: Node) -> Node:
        with self.graph.gm.graph.inserting_before(self.layer.node):
            return self.graph.add(stands_for, target, op.args(), {})

    def _bare(self, codes: Node, scale: float, divide: bool) -> Node:
        centre = self._number(self.centre) if self.centre else None
        op = Dequantize(codes, self._number(scale), centre, self.op.format, torch.float32, divide)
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
