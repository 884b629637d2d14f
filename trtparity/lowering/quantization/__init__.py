"""Brings quantize and dequantize nodes into the forms that the builder fuses, and chooses their layers."""
