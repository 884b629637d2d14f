"""The element formats that codes can have."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    lowest: float
    highest: float
    storage: torch.dtype
    """Holds one code per element, exactly. 4-bit codes may also come packed, two per uint8."""
    tensorrt: str | None = None
    """The `DataType` that TensorRT's quantize and dequantize layers take for it, if any."""
    mantissa_bits: int | None = None
    """None for integers."""
    smallest_normal: float = 1.0
    wider: str | None = None
    """The next format that holds every code exactly."""

    @property
    def is_integer(self) -> bool:
        return self.mantissa_bits is None

    def holds(self, lowest: float, highest: float) -> bool:
        return self.lowest <= lowest and highest <= self.highest

    def shift_to_hold(self, lowest: torch.Tensor, highest: torch.Tensor) -> torch.Tensor:
        """The least that must be added to each range to bring it within this format's."""
        return (self.lowest - lowest).clamp(min=0) - (highest - self.highest).clamp(min=0)

    def is_packed(self, storage: torch.dtype) -> bool:
        return self.bits == 4 and storage == torch.uint8

    def magnitudes(self) -> torch.Tensor:
        """A float format's finite non-negative values, ascending: the index is the bit pattern."""
        assert self.mantissa_bits is not None
        steps = 2**self.mantissa_bits
        patterns = torch.arange(2 ** (self.bits - 1))
        exponent, fraction = patterns // steps, patterns % steps / steps
        values = torch.where(exponent == 0, fraction, (1 + fraction) * 2.0 ** (exponent - 1))
        values = values * self.smallest_normal
        return values[values <= self.highest]


HALVES = (torch.float16, torch.bfloat16)
_E4M3 = torch.float8_e4m3fn

FORMATS = {
    format.name: format
    for format in (
        Format("int4", 4, -8, 7, torch.int8, "INT4", wider="int8"),
        Format("int8", 8, -128, 127, torch.int8, "INT8"),
        Format("uint8", 8, 0, 255, torch.uint8),
        Format("int16", 16, -(2**15), 2**15 - 1, torch.int16),
        Format("uint16", 16, 0, 2**16 - 1, torch.uint16),
        Format("int32", 32, -(2**31), 2**31 - 1, torch.int32),
        Format("fp4", 4, -6, 6, _E4M3, "FP4", mantissa_bits=1, wider="fp8"),
        Format("fp4_e3m0", 4, -16, 16, _E4M3, mantissa_bits=0, smallest_normal=0.25, wider="fp8"),
        Format("fp6_e2m3", 6, -7.5, 7.5, _E4M3, mantissa_bits=3, wider="fp8"),
        Format("fp6_e3m2", 6, -28, 28, _E4M3, mantissa_bits=2, smallest_normal=0.25, wider="fp8"),
        Format("fp8", 8, -448, 448, _E4M3, "FP8", mantissa_bits=3, smallest_normal=2**-6),
        Format("fp8_e5m2", 8, -57344, 57344, torch.float8_e5m2, mantissa_bits=2, smallest_normal=2**-14),
    )
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown format {name!r}; use one of {', '.join(FORMATS)}")
    return FORMATS[name]


def format_stored_as(dtype: torch.dtype) -> Format:
    """The format that uses all bits of `dtype`."""
    for format in FORMATS.values():
        if format.storage == dtype and format.bits == 8 * dtype.itemsize:
            return format
    stored = dict.fromkeys(str(format.storage) for format in FORMATS.values())
    raise ValueError(f"{dtype} cannot hold codes; use one of {', '.join(stored)}")


def integer_format_for(lowest: float, highest: float) -> Format:
    """The narrowest whole-byte integer format that holds the range."""
    for format in FORMATS.values():
        if format.is_integer and format.bits >= 8 and format.holds(lowest, highest):
            return format
    raise ValueError(f"no integer format holds {lowest} to {highest}; keep the range within int32")
