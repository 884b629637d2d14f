"""Weights and casts that a library leaves as ordinary ops, recognised and made quantize and dequantize."""
