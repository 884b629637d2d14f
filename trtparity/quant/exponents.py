"""E8M0 scales: how each library picks a block's power of two from its largest magnitude.

The libraries read a float's bits, which TensorRT cannot, or take a logarithm, whose last bit differs between
machines. But each rule is a step function, so comparing with its thresholds gives the same byte.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trtparity.quant.formats import FORMATS, Format

BIAS = 127
NAN_BYTE = 255
_FRACTION_BITS = 23
_INFINITY_BITS = 255 << _FRACTION_BITS


def _floor_log2(x: Tensor, carry: int = 0) -> Tensor:
    """Read from the bits, after adding `carry` to them."""
    return ((x.view(torch.int32) + carry) >> _FRACTION_BITS) - BIAS


def _ceil_log2(x: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(x.clamp(2.0**-BIAS, 2.0**BIAS))
    return exponent - (fraction == 0.5).int()


def _max_exponent(format: Format) -> int:
    return int(math.log2(format.highest))


def _half_step(format: Format) -> int:
    return 1 << (_FRACTION_BITS - 1 - (format.mantissa_bits or 0))


def _plus_almost_half_step(x: Tensor, format: Format) -> Tensor:
    return (x.view(torch.int32) + _half_step(format) - 1).clamp(max=_INFINITY_BITS).view(torch.float32)


class Rule(NamedTuple):
    exponent: Callable[[Tensor, Format], Tensor]
    highest: int = BIAS
    lowest_multiplier: float = 2.0**BIAS
    """What the data is multiplied by under byte 0, whose scale is subnormal."""


RULES = {
    "tensorrt": Rule(lambda x, f: _ceil_log2(x / f.highest)),
    "torchao_rceil": Rule(lambda x, f: (x / f.highest).log2().ceil(), lowest_multiplier=1.0),
    "torchao_floor": Rule(lambda x, f: _floor_log2(x) - _max_exponent(f), lowest_multiplier=2.0**126),
    "torchao_even": Rule(
        lambda x, f: _floor_log2(x, _half_step(f)) - _max_exponent(f), lowest_multiplier=2.0**126
    ),
    "torchao_ceil": Rule(
        lambda x, f: _floor_log2(x, 2**_FRACTION_BITS - 1) - _max_exponent(f), lowest_multiplier=2.0**126
    ),
    "compressed_tensors": Rule(
        lambda x, f: _floor_log2(x, _half_step(f if f.bits == 6 else FORMATS["fp4"])) - _max_exponent(f)
    ),
    "fbgemm_nearest": Rule(lambda x, f: (x.log2() + 0.5).floor() - _max_exponent(f), highest=125),
    "fbgemm_floor": Rule(lambda x, f: x.log2().floor() - _max_exponent(f), highest=125),
    "fbgemm_even": Rule(
        lambda x, f: _plus_almost_half_step(x, f).log2().floor() - _max_exponent(f), highest=125
    ),
    "fbgemm_ceil": Rule(lambda x, f: x.log2().ceil() - _max_exponent(f), highest=125),
}


class _Thresholds(NamedTuple):
    starts: list[float]
    """For each byte, the smallest magnitude that gets it or a higher one."""
    last_finite: float
    at_infinity: float


@functools.cache
def _thresholds(rule: Rule, format: Format) -> _Thresholds:
    def byte(bits: Tensor) -> Tensor:
        return rule.exponent(bits.int().view(torch.float32), format).clamp(-BIAS, rule.highest) + BIAS

    # Positive floats are ordered like their bits, so a bisection finds every threshold at once.
    wanted = torch.arange(256, device="cpu")
    low, high = torch.zeros_like(wanted), torch.full_like(wanted, _INFINITY_BITS)
    while (low < high).any():
        middle = (low + high) // 2
        reached = (byte(middle) >= wanted) | (low == high)
        low, high = torch.where(reached, low, middle + 1), torch.where(reached, middle, high)
    last_finite, at_infinity = byte(wanted[:2] + _INFINITY_BITS - 1).tolist()
    return _Thresholds(high.int().view(torch.float32).tolist(), float(last_finite), float(at_infinity))


def _look_up(table: list[float], index: Tensor) -> Tensor:
    entries = torch.tensor(table, dtype=torch.float32, device=index.device)
    return entries.index_select(0, index.reshape(-1).int()).reshape(index.shape)


def exponent_bytes(blocks: Tensor, rule: Rule, format: Format) -> Tensor:
    """For each row of an fp32 matrix, its E8M0 byte as a float."""
    thresholds, magnitudes = _thresholds(rule, format), blocks.abs()
    has_nan = magnitudes.sum(1, keepdim=True).isnan()  # TensorRT's maximum may drop a NaN
    largest = magnitudes.amax(1, keepdim=True).masked_fill(has_nan, 1.0)
    estimate = largest.log() * (1 / math.log(2)) + (BIAS - math.log2(thresholds.starts[BIAS]))
    nearest = estimate.round().clamp(1.0, thresholds.last_finite)
    byte = torch.where(largest < _look_up(thresholds.starts, nearest), nearest - 1.0, nearest)
    if thresholds.at_infinity != thresholds.last_finite:
        byte = byte.masked_fill(largest > torch.finfo(torch.float32).max, thresholds.at_infinity)
    return byte.masked_fill(has_nan, float(NAN_BYTE))


def powers(byte: Tensor) -> Tensor:
    """The scales that E8M0 bytes stand for, in fp32."""
    return _look_up([*(2.0 ** (each - BIAS) for each in range(NAN_BYTE)), math.nan], byte)


def multipliers(byte: Tensor, rule: Rule) -> Tensor:
    """The reciprocals of the scales that E8M0 bytes stand for."""
    return _look_up([rule.lowest_multiplier, *(2.0 ** (BIAS - each) for each in range(1, 255)), 1.0], byte)
