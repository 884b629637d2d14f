"""Repairs of the faults in Torch-TensorRT's converters, a module for each kind."""
