"""Repairs of the faults in Torch-TensorRT's converters, a module for each family of ops.

All repairs of an op are registered in its family's module, whose docstring names the ops. As with a user's
repairs, the one registered last is tried first: the lowest in the file. No family imports another, so the
order of imports does not matter.
"""
