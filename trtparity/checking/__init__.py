"""`check`: compiles a model, runs it beside eager PyTorch, and explains. `build` keeps the engine."""

from trtparity.checking.api import check
from trtparity.checking.shipping import BuildError, build

__all__ = ["BuildError", "build", "check"]
