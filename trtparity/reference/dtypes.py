"""TensorRT's data types as torch tensors, and rounding into them."""

import torch
from torch import Tensor

from .slices import in_slices

# torch cannot compute on 4-bit types, so each is held in a byte type that has all of its values.
TORCH_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "UINT8": torch.uint8,
    "BOOL": torch.bool,
    "FP8": torch.float8_e4m3fn,
    "E8M0": torch.float8_e8m0fnu,
    "INT4": torch.int8,
    "FP4": torch.float8_e4m3fn,
}
FOUR_BIT = ("INT4", "FP4")
INTEGER_RANGES = {"INT4": (-8, 7), "INT8": (-128, 127), "UINT8": (0, 255)}
LARGEST = {"FP8": 448.0, "FP4": 6.0, "INT8": 127.0, "INT4": 7.0}
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def widen(x: Tensor) -> Tensor:
    """Narrower floats as fp32, in which layers accumulate. Other types stay as they are."""
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def saturate(x: Tensor, type_name: str) -> Tensor:
    """Rounds fp32 to the nearest value of a quantized type, ties to even, clamped to its range."""
    if type_name in INTEGER_RANGES:
        rounded = x.round().clamp_(*INTEGER_RANGES[type_name]).nan_to_num_(0.0)
    elif type_name == "FP8":
        rounded = x.clamp(-LARGEST["FP8"], LARGEST["FP8"])
    elif type_name == "FP4":
        x = x.nan_to_num(0.0).clamp_(-LARGEST["FP4"], LARGEST["FP4"])
        spacing = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
        rounded = (x / spacing).round_() * spacing
    else:
        raise NotImplementedError(f"quantizing to {type_name} is not implemented")
    return rounded.to(TORCH_DTYPES[type_name])


def round_up_to_e8m0(x: Tensor) -> Tensor:
    """The smallest power of two in E8M0's range that is at least `x`."""
    mantissa, exponent = torch.frexp(x.clamp(2.0**-127, 2.0**127))
    codes = exponent + 127 - (mantissa == 0.5).int()
    return codes.masked_fill(x.isnan(), 255).to(torch.uint8).view(torch.float8_e8m0fnu)


def unpack_four_bit(packed: Tensor, count: int, type_name: str) -> Tensor:
    """Two elements from each byte, the low half first."""
    values = torch.tensor([*FP4_MAGNITUDES, *(-value for value in FP4_MAGNITUDES)], dtype=torch.float32)
    as_fp8 = values.to(torch.float8_e4m3fn).view(torch.int8)

    def pairs(rows: slice) -> Tensor:
        words = packed[rows].to(torch.int16)
        codes = words.bitwise_or_(words << 4).bitwise_and_(0x0F0F).view(torch.int8)
        codes = codes.bitwise_xor_(8).sub_(8) if type_name == "INT4" else as_fp8.index_select(0, codes.int())
        return codes.view(torch.int16)

    both = in_slices(torch.empty_like(packed, dtype=torch.int16), 0, 2 * len(packed), pairs)
    return both.view(TORCH_DTYPES[type_name])[:count]
