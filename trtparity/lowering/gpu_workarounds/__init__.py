"""Where a GPU is reported to differ from TensorRT's documentation: forms that are right either way."""
