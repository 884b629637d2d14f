"""Reads the canonical ops' nodes, and holds the recipe for converting one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from trtparity.graph.marks import RECIPE
from trtparity.quant import Format, Rounding, format_named
from trtparity.quant.ops import product_dtype


class Quantize(NamedTuple):
    """The arguments of a quantize: nodes in a graph, tensors in a converter."""

    x: Any
    scale: Any
    zero_point: Any
    format: Format
    qmin: float
    qmax: float
    rule: Rounding

    @staticmethod
    def of(args: Any) -> Quantize:
        x, scale, zero_point, format, qmin, qmax, rounding = args
        return Quantize(x, scale, zero_point, format_named(format), qmin, qmax, Rounding.parse(rounding))

    def args(self) -> tuple[Any, ...]:
        return (*self[:3], self.format.name, float(self.qmin), float(self.qmax), str(self.rule))


class Dequantize(NamedTuple):
    codes: Any
    scale: Any
    zero_point: Any
    format: Format
    dtype: torch.dtype
    divide: bool

    @staticmethod
    def of(args: Any) -> Dequantize:
        codes, scale, zero_point, format, dtype, divide = args
        return Dequantize(codes, scale, zero_point, format_named(format), dtype, divide)

    def args(self) -> tuple[Any, ...]:
        return (*self[:3], self.format.name, self.dtype, self.divide)


@dataclass(frozen=True)
class Recipe:
    scaling: Literal["layer", "unit", "none"] = "none"
    """TensorRT's Q or DQ layer applies the scale; or it runs at scale 1 beside ordinary layers; or there
    is none, unless the codes' type can be read or written no other way."""
    element: str = "int8"
    """The format of the codes inside the engine."""
    reason: str = ""
    inexact: bool = False
    """The values may differ from eager's in their last bit."""
    exact_ties: bool = False
    rounds_by_adding: bool = False
    """In place of a rounding layer, which the builder fuses into no convolution."""
    computed_scale: bool = False
    """The scale is made in the engine, to keep the builder from storing the weight as floats."""
    fenced: bool = False
    """A clip that changes no value follows the DQ, so that the builder does not fuse across it."""
    in_halves: bool = False
    """TensorRT lacks the weight's float format, so its codes are stored as fp16, which holds them all."""


def recipe_of(node: Node) -> Recipe:
    recipe: Recipe = node.meta[RECIPE]
    return recipe


def is_sound(scale: torch.Tensor) -> bool:
    """Whether a scale may reach a Q or DQ layer: it and its reciprocal are normal, positive fp32 numbers."""
    tiny = torch.finfo(torch.float32).tiny
    scale = scale.to(product_dtype(scale.dtype)).double()
    return bool(((scale >= tiny) & (scale <= 1 / tiny)).all())


def is_power_of_two(scale: torch.Tensor) -> bool:
    return bool((torch.frexp(scale.double()).mantissa == 0.5).all())


def uniform_value(tensor: torch.Tensor) -> float | None:
    """The value of all elements, if they have one."""
    values = tensor.double().unique()
    return float(values) if values.numel() == 1 else None
