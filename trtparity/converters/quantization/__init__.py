"""The converters of `trtparity.quantize`, `dequantize` and `round_to_blocks`."""
