"""Brings quantized activations onto TensorRT's INT8, FP8 and FP4 kernels."""
