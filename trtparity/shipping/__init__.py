"""`build` and `save`, which are a check that keeps its engines, and `load`."""

from trtparity.shipping.building import BuildError, build, save
from trtparity.shipping.programs import load

__all__ = ["BuildError", "build", "load", "save"]
