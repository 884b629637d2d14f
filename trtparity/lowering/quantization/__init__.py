"""Brings quantize and dequantize nodes into the forms that the builder fuses, and plans their layers."""
