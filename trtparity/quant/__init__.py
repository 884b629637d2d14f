"""Formats, rounding rules, packing and the quantize and dequantize ops. Pure PyTorch."""

from trtparity.quant import fake_kernels  # noqa: F401
from trtparity.quant.block_scaling import ROUND_TO_BLOCKS
from trtparity.quant.formats import FORMATS, HALVES, Format, format_named, format_stored_as
from trtparity.quant.mx4 import DEQUANTIZE_MX4, QUANTIZE_MX4
from trtparity.quant.ops import DEQUANTIZE, QUANTIZE, dequantize, quantize
from trtparity.quant.rounding import Rounding

__all__ = [
    "DEQUANTIZE",
    "DEQUANTIZE_MX4",
    "FORMATS",
    "HALVES",
    "QUANTIZE",
    "QUANTIZE_MX4",
    "ROUND_TO_BLOCKS",
    "Format",
    "Rounding",
    "dequantize",
    "format_named",
    "format_stored_as",
    "quantize",
]
