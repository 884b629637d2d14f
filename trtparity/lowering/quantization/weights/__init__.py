"""Brings quantized weights into the forms that TensorRT's kernels read without expanding them."""
