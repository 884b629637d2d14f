"""Layers that store codes, and decode their `weight` with the canonical ops whenever it is read."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from trtparity.quant import FORMATS, dequantize
from trtparity.quant.packing import pack


class Dequantized(torch.nn.Module):
    """`(codes - zero_point) * scale`. 8-bit floats are stored as plain bytes, which all serializers take."""

    scale: Tensor
    zero_point: Tensor | None
    scale_divisor: Tensor | None

    def __init__(
        self,
        format: str,
        dtype: torch.dtype,
        scale: Tensor,
        zero_point: Tensor | None = None,
        scale_divisor: Tensor | None = None,
    ) -> None:
        """With a `scale_divisor`, the scales are FP8 codes themselves, as in NVFP4."""
        super().__init__()
        self.format, self.dtype = FORMATS[format], dtype
        self.byte_scales = scale.dtype if scale.itemsize == 1 else None
        self.register_buffer("scale", owned(scale.view(torch.uint8) if self.byte_scales else scale))
        self.register_buffer("zero_point", None if zero_point is None else owned(zero_point))
        self.register_buffer("scale_divisor", None if scale_divisor is None else owned(scale_divisor))

    def stored(self, codes: Tensor) -> Tensor:
        """One code per element, as `forward` takes them."""
        if self.format.bits == 4 and codes.shape[-1] % 2 == 0:
            return pack(codes.contiguous(), self.format)
        return codes.contiguous() if self.format.is_integer else codes.contiguous().view(torch.int8)

    def forward(self, codes: Tensor) -> Tensor:
        if not self.format.is_integer and not self.format.is_packed(codes.dtype):
            codes = codes.view(self.format.storage)
        scale = self.scale.view(self.byte_scales) if self.byte_scales else self.scale
        if self.scale_divisor is not None:
            scale = dequantize(scale, self.scale_divisor, divide=True)
        return dequantize(codes, scale, self.zero_point, format=self.format.name, dtype=self.dtype)

    def extra_repr(self) -> str:
        return f"{self.format.name}, scales={tuple(self.scale.shape)}"


class Reordered(torch.nn.Module):
    """Takes each column of a weight from where activation order has put it."""

    places: Tensor

    def __init__(self, places: Tensor) -> None:
        super().__init__()
        self.register_buffer("places", places)

    def forward(self, weight: Tensor) -> Tensor:
        return weight.index_select(1, self.places)


def owned(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def in_whole_blocks(parameter: Tensor, shape: Sequence[int], block: Sequence[int]) -> Tensor:
    """Where the last block is cut short, the parameter for smaller blocks that divide the axis."""
    for axis, (size, length) in enumerate(zip(shape, block, strict=True)):
        if size % length and parameter.shape[axis] > 1:
            smaller = math.gcd(size, length)
            parameter = parameter.repeat_interleave(length // smaller, axis).narrow(axis, 0, size // smaller)
    return parameter


def store_weight(
    layer: torch.nn.Module, stored: Tensor, decoder: torch.nn.Module, order: Tensor | None = None
) -> None:
    """Makes `layer.weight` stand for `decoder(stored)`, whose columns are the weight's in `order`.

    The layer keeps its class's forward and its hooks.
    """
    if order is not None and (order.diff() != 1).any():
        decoder = torch.nn.Sequential(decoder, Reordered(order.argsort().int()))
    layer._parameters.pop("weight", None)
    layer.register_buffer("weight", stored)
    parametrize.register_parametrization(layer, "weight", decoder, unsafe=True)
