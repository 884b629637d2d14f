"""Tells from a decoded weight's values which codes and which blocks it has. Every answer is verified."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trtparity.quant import FORMATS, Format, dequantize
from trtparity.quant.blocks import in_blocks, split
from trtparity.quant.packing import pack

_SAMPLE = 4096
_SAMPLE_OF_LINE = 64
_SMALLEST_BLOCK = 8

# A format, and what to add to its codes. Unsigned nibbles are INT4 with a zero point.
_CANDIDATES = [("int4", 0), ("fp4", 0), ("int4", 8), ("int8", 0), ("fp8", 0), ("int8", 128)]
_STORED_AS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}


class Codes(NamedTuple):
    codes: Tensor
    format: str
    zero_point: Tensor | None

    def times(self, scale: Tensor, dtype: torch.dtype, divide: bool = False) -> Tensor:
        return dequantize(self.codes, scale, self.zero_point, format=self.format, dtype=dtype, divide=divide)


def same_values(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or (a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _encoded(values: Tensor, format: Format, offset: int) -> Tensor | None:
    codes = (values - offset if offset else values).to(format.storage)
    if format.bits == 4:
        allowed = torch.arange(-8, 8) if format.is_integer else format.magnitudes()
        allowed = allowed if format.is_integer else torch.cat([allowed, -allowed])
        used = codes.view(torch.uint8).flatten().bincount().nonzero().flatten()
        if not torch.isin(used, allowed.to(format.storage).view(torch.uint8).to(used)).all():
            return None
    decoded = codes.to(values.dtype)
    return codes if same_values(decoded + offset if offset else decoded, values) else None


def codes_of(values: Tensor, stored: Tensor) -> Codes | None:
    """`values` as codes, if a format holds them all. `stored` is what the model decodes them from."""
    own = _STORED_AS.get(stored.dtype) if stored.numel() >= values.numel() else None
    values = (values if values.itemsize > 1 else values.half()).contiguous()
    for name, offset in [(own, 0), *_CANDIDATES[3:]] if own else _CANDIDATES:
        format = FORMATS[name]
        if _encoded(values.view(-1)[:_SAMPLE], format, offset) is None:
            continue
        if (codes := _encoded(values, format, offset)) is not None:
            zero_point = torch.full([1] * codes.dim(), -offset, device=codes.device) if offset else None
            return Codes(_shared_with(stored, _packed(codes, format)), name, zero_point)
    return None


def codes_in_blocks(values: Tensor, stored: Tensor, blocks: Sequence[int]) -> Codes | None:
    """As `codes_of`, but a narrower format may hold each block about a zero point of its own.

    GPTQ and AWQ subtract such zero points before they scale, so their 4-bit codes arrive as -15 to 15.
    """
    plain = codes_of(values, stored)
    is_stored_in_bytes = stored.itemsize == 1 and stored.numel() >= values.numel()
    if is_stored_in_bytes or values.dtype == torch.bool or (plain and FORMATS[plain.format].bits == 4):
        return plain
    values = (values.half() if values.itemsize == 1 else values).contiguous()
    parts, within = split(values, blocks)
    if values.numel() < _SMALLEST_BLOCK * math.prod(blocks):
        return plain
    low, high = (each.reshape(blocks).float() for each in (parts.amin(within), parts.amax(within)))
    for format in (FORMATS["int4"], FORMATS["int8"])[: 1 if plain else 2]:
        if (high - low <= format.highest - format.lowest).all() and high.abs().max() < 2**15:
            # The smallest zero points, since the kernel's product and theirs have to cancel.
            zero_point = format.shift_to_hold(low, high).round()
            if (codes := _encoded(in_blocks(torch.add, values.float(), zero_point), format, 0)) is not None:
                return Codes(_packed(codes, format), format.name, zero_point.int())
    return plain


def _packed(codes: Tensor, format: Format) -> Tensor:
    return pack(codes, format) if format.bits == 4 and codes.shape[-1] % 2 == 0 else codes


def _shared_with(stored: Tensor, codes: Tensor) -> Tensor:
    """The model's own memory, where it already holds these bytes."""
    if stored.nbytes != codes.nbytes or not stored.is_contiguous() or not stored.dim():
        return codes
    own = stored.view(torch.uint8).view(codes.shape)
    return own.view(codes.dtype) if torch.equal(own, codes.view(torch.uint8)) else codes


def coarsest(scale: Tensor) -> Tensor:
    """Undoes the repeating of a scale within its blocks."""
    for axis, size in enumerate(scale.shape):
        lines = scale.movedim(axis, 0).reshape(size, -1)
        changes = (lines[1:] != lines[:-1]).any(1).nonzero().flatten() + 1
        block = size
        while (remainders := changes % block).any():  # their greatest common divisor
            block = math.gcd(block, int(remainders.max()))
        scale = scale.movedim(axis, 0)[::block].movedim(0, axis)
    return scale.contiguous()


def grouping_order(scale: Tensor) -> tuple[int, Tensor] | None:
    """An axis of a matrix, and the order along it that brings equal scales together into blocks.

    GPTQ's activation order scatters each group over the inputs. Equal groupings give equal orders.
    """
    for axis, size in enumerate(scale.shape if scale.dim() == 2 else ()):
        lines = scale.movedim(axis, 0)
        if len(lines[:, 0].unique()) * _SMALLEST_BLOCK > size:
            continue
        # bf16 has so few values that a long axis repeats them by chance, so whole lines must agree.
        sample = lines[:, :: -(-lines.shape[1] // _SAMPLE_OF_LINE)]
        group = sample.float().unique(dim=0, return_inverse=True)[1]
        positions = torch.arange(size, device=scale.device)
        first = torch.full_like(positions, size).scatter_reduce(0, group, positions, "amin")[group]
        if len(first.unique()) * _SMALLEST_BLOCK <= size and same_values(lines[first], lines):
            return axis, first.argsort(stable=True)
    return None


def as_e8m0(scale: Tensor) -> Tensor:
    """`scale` in one byte each, if it holds only powers of two; else as it is."""
    narrow = scale.float().to(torch.float8_e8m0fnu)
    return narrow if same_values(narrow.float(), scale.float()) else scale
