"""`check`: compiles a model, runs it beside eager PyTorch, and explains."""

from trtparity.checking.api import check

__all__ = ["check"]
