"""An estimate of a kernel's time, to choose between kernels and to compare plans."""

from __future__ import annotations

_MULTIPLY_ADDS_PER_BYTE = {"float32": 19, "float16": 38, "bfloat16": 38, "fp8": 76, "int8": 152, "fp4": 304}
"""What an RTX 3090 computes, with sums in 32 bits, while it moves a byte, by NVIDIA's peak figures.
FP8 and FP4, which it lacks, stand to fp16 as they do on an RTX 5090."""


def estimated_time(bytes_moved: float, multiply_adds: float = 0, computes_in: str = "float32") -> float:
    """In the time of one byte. A kernel takes the longer of its memory traffic and its arithmetic."""
    rate = _MULTIPLY_ADDS_PER_BYTE.get(computes_in, _MULTIPLY_ADDS_PER_BYTE["float32"])
    return max(bytes_moved, multiply_adds / rate)
