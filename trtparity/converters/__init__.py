"""FX node to TensorRT layers."""
