"""What the quantize and dequantize converters share: their checks, and lining scales up with data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from trtparity._host.builder import capabilities
from trtparity.converters import dtype_widening
from trtparity.converters.net import Net, Tensor
from trtparity.graph.marks import RECIPE
from trtparity.graph.nodes import value_of
from trtparity.lowering.quantization.canonical import Recipe, recipe_of
from trtparity.quant.blocks import blocked_axes, varying_axes


def check_operands(node: Node, settings: Any) -> str | None:
    if RECIPE not in node.meta:
        return "the graph was lowered while trtparity was off; call trtparity.enable() before compiling"
    inputs = [each for each in node.all_input_nodes if each.op != "get_attr"]
    if (
        any(value_of(each).dtype == torch.float64 for each in (node, *inputs))
        and not settings.truncate_double
    ):
        return "TensorRT has no float64; use float32 data and scales, or pass truncate_double=True"
    if any(value_of(each).dtype == torch.float8_e8m0fnu for each in inputs):
        return "Torch-TensorRT cannot pass E8M0 scales into an engine; cast them to float32 first"
    reasons = [*map(dtype_widening.refuse_input, inputs), dtype_widening.refuse_plain_int8(node, settings)]
    return next(filter(None, reasons), None)


def begin(ctx: Any, name: str) -> tuple[Net, Recipe]:
    recipe = recipe_of(ctx.current_node)
    net = Net(ctx, name)
    net.report("emulated" if recipe.scaling == "none" else "native", recipe.reason)
    return net, recipe


def typed_layer(
    net: Net, kind: str, x: Tensor, scale: Tensor, to: torch.dtype | str, axis: int = 0
) -> Tensor:
    """A Q or DQ layer. They take no 0-d data."""
    if net.rank(x) == 0:
        return net.reshape(typed_layer(net, kind, net.reshape(x, [1]), scale, to), [])
    floats = x.dtype if kind == "quantize" else net.type(to)
    if floats != scale.dtype and scale.dtype.name != "E8M0" and not capabilities.has("mixed_scale_types"):
        if kind == "quantize":
            return typed_layer(net, kind, net.cast(x, net.dtype(scale)), scale, to, axis)
        return net.add("cast", typed_layer(net, kind, x, scale, net.dtype(scale), axis), floats)
    return net.add(kind, x, scale, net.type(to), axis=axis)


def unit_scale(net: Net) -> Tensor:
    return net.tensor(torch.ones(()))


def computed(net: Net, scale: Tensor) -> Tensor:
    """`scale`, but not as a constant that the builder could fold into a weight."""
    return net.binary("PROD", scale, net.filled(1.0, net.dtype(scale), net.rank(scale)))


class Blocks:
    """Splits each blocked axis in two, so that parameters broadcast against the data."""

    def __init__(self, net: Net, data_shape: Sequence[int], parameters: Sequence[Node | None]) -> None:
        self._net, self._data_shape = net, data_shape
        shapes = [value_of(each).shape for each in parameters if each is not None]
        self._counts = {axis: shape[axis] for shape in shapes for axis in blocked_axes(data_shape, shape)}

    def split(self, data: Tensor) -> Tensor:
        if not self._counts:
            return data
        self._sizes = self._net.sizes_of(data, self._data_shape)
        sizes: list[Any] = []
        for axis, size in enumerate(self._sizes):
            sizes.extend(self._halves(axis, size) if axis in self._counts else [size])
        return self._net.reshape(data, sizes)

    def _halves(self, axis: int, size: int | Tensor) -> list[Any]:
        count = self._counts[axis]
        known = int(count) if isinstance(count, int) else int(self._data_shape[axis] // count)
        other = (
            size // known
            if isinstance(size, int)
            else self._net.binary("FLOOR_DIV", size, self._net.sizes([known]))
        )
        return [known, other] if isinstance(count, int) else [other, known]

    def parameter(self, value: Tensor | torch.Tensor, node: Node, dtype: torch.dtype) -> Tensor:
        tensor = self._net.tensor(value, dtype)
        if not self._counts:
            return tensor
        shape, sizes = value_of(node).shape, []
        for axis, size in enumerate(self._net.sizes_of(tensor, shape)):
            if axis not in self._counts:
                sizes.append(size)
            elif axis in varying_axes(shape) and axis not in blocked_axes(self._data_shape, shape):
                sizes.extend(self._halves(axis, size))
            else:
                sizes.extend([size, 1])
        return self._net.reshape(tensor, sizes)

    def join(self, data: Tensor) -> Tensor:
        return self._net.reshape(data, self._sizes) if self._counts else data
