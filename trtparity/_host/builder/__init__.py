"""TensorRT's builder: its targets, what it can build for them, and the kernels that it plans."""
