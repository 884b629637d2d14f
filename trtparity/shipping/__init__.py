"""`build`: a check that keeps its engine."""

from trtparity.shipping.build import BuildError, build

__all__ = ["BuildError", "build"]
