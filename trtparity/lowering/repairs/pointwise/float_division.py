"""`%`, `fmod` and `//` of floats. Eager's are exact: `1.0 // 0.1` is 9, though the quotient rounds to 10."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.graph.nodes import dtype_of, is_integral, packet
from trtparity.quant import HALVES
from trtparity.registry import node_repair

aten = torch.ops.aten

_FLOATS = (torch.float32, *HALVES)
_DIGIT_BITS = 11
"""The bits in each digit of a quotient. A digit's product with half of a float32's 24 bits is exact."""
_FLOORED_BITS = 55
"""Beside a quotient with more bits, the remainder is lost in rounding."""


def _is_power_of_two(divisor: Any) -> bool:
    return isinstance(divisor, int | float) and abs(math.frexp(divisor)[0]) == 0.5


def _in_float32(operand: Any, rounded_to: torch.dtype | None) -> Tensor:
    tensor = operand if isinstance(operand, Tensor) else torch.ones((), dtype=torch.float32) * operand
    return tensor.to(rounded_to).float()


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """Veltkamp's split into two numbers of 12 bits. Its product is exact, so an FMA changes nothing."""
    spread = x * 4096 + x
    high = spread - (spread - x)
    return high, x - high


def _quotient_bits(dtype: Any, divisor: Any) -> int:
    """The number of bits in the integer part of the largest quotient."""
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps
    if isinstance(divisor, int | float) and math.isfinite(divisor):
        least = max(least, abs(divisor) / 2)  # it is yet to be rounded
    elif isinstance(divisor, torch.SymInt) or (isinstance(divisor, Tensor) and is_integral(divisor.dtype)):
        least = 1
    return max(math.ceil(math.log2(limits.max / least)), 1)


def _times_power_of_two(x: Tensor, exponent: int) -> Tensor:
    """Multiplies in steps, so that each factor fits into float32."""
    while exponent:
        step = min(exponent, 126)
        x, exponent = x * 2.0**step, exponent - step
    return x


def _fmod(x: Tensor, divisor: Tensor, is_power_of_two: bool, quotient_bits: int) -> Tensor:
    if is_power_of_two:
        quotient = x / divisor
        return torch.where(quotient.isinf(), x * 0, x - quotient.trunc() * divisor)
    # Both are scaled where the split would overflow, and `x` is halved where a digit's product might.
    scale = torch.where(divisor.abs() < 1e34, 1.0, 2.0**-16)
    rest, unit = x.abs() * scale, divisor.abs() * scale
    parts = 1 + (rest > 1e38).float()
    rest = _long_division(rest / parts, unit, quotient_bits) * parts
    rest = rest - unit * (rest >= unit).float()
    return torch.where(x.abs() < divisor.abs(), x, rest / scale * x.sign())


def _long_division(rest: Tensor, divisor: Tensor, quotient_bits: int) -> Tensor:
    """The exact remainder of two positive numbers. A digit may be one too large or small."""
    high, low = _halves(divisor)
    for place in reversed(range(0, quotient_bits, _DIGIT_BITS)):
        digit = (rest / _times_power_of_two(divisor, place)).trunc()  # 0 where that product overflows
        rest = rest - _times_power_of_two(digit * high, place) - _times_power_of_two(digit * low, place)
    return rest + divisor * ((rest < 0).float() - (rest >= divisor).float())


def _is_opposite(rest: Tensor, divisor: Tensor) -> Tensor:
    return rest.sign() * divisor < 0


@node_repair(aten.fmod, aten.remainder.Tensor, aten.remainder.Scalar, when=lambda x: dtype_of(x) in _FLOATS)
def exact_float_remainder(node: Node, x: Tensor, divisor: Any) -> Tensor:
    """Torch-TensorRT computes a remainder from a rounded quotient, and eager's is exact."""
    a, b = (_in_float32(each, dtype_of(node)) for each in (x, divisor))
    rest = _fmod(a, b, _is_power_of_two(divisor), _quotient_bits(dtype_of(node), divisor))
    if packet(node) is aten.remainder:
        rest = torch.where(_is_opposite(rest, b), rest + b, rest)
    return rest.to(dtype_of(node))


@node_repair(aten.remainder.Scalar_Tensor, scope="unconverted")
def scalar_remainder(node: Node, number: Any, divisor: Tensor) -> Tensor:
    """Torch-TensorRT has no converter for `scalar % tensor`."""
    return (torch.zeros([], dtype=dtype_of(node)) + number) % divisor


def _type_of_the_divisor(node: Node, divisor: Any) -> torch.dtype | None:
    """Eager divides by a single number in float32."""
    return dtype_of(node) if isinstance(divisor, Tensor) and divisor.dim() else torch.float32


def _floors_floats(node: Node) -> bool:
    floors = packet(node) is aten.floor_divide or str(node.kwargs.get("rounding_mode")) == "floor"
    return floors and dtype_of(node) in _FLOATS


@node_repair(aten.floor_divide, aten.div, when=_floors_floats)
def exact_floor_divide(node: Node, x: Any, divisor: Any, **_: Any) -> Tensor:
    """TensorRT floors a rounded quotient, which may already have rounded up to the next integer."""
    a, b = _in_float32(x, dtype_of(node)), _in_float32(divisor, _type_of_the_divisor(node, divisor))
    rest = _fmod(a, b, _is_power_of_two(divisor), _FLOORED_BITS)
    nearly_whole = (a - rest) / b - _is_opposite(rest, b).float()
    whole = nearly_whole.floor()
    whole = whole + (nearly_whole - whole > 0.5).float()
    overflows = (b == 0) | ((a / b).isinf() & (a.abs() < math.inf))
    return torch.where(overflows, a / b, whole).to(dtype_of(node))


def _truncates_floats(node: Node) -> bool:
    return dtype_of(node) in _FLOATS and str(node.kwargs.get("rounding_mode")) == "trunc"


@node_repair(aten.div, when=_truncates_floats)
def trunc_divide_floats(node: Node, x: Any, divisor: Any, **_: Any) -> Tensor:
    """Torch-TensorRT takes a quotient's sign from the product of the operands, which underflows."""
    dtype = _type_of_the_divisor(node, divisor)
    quotient = _in_float32(x, dtype_of(node)) / _in_float32(divisor, dtype)
    return quotient.to(dtype).trunc().to(dtype_of(node))
