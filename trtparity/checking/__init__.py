"""`check`: compiles a model, runs it beside eager PyTorch, and explains."""

import importlib
from typing import Any

from trtparity.checking.api import check

__all__ = ["check"]


def __getattr__(name: str) -> Any:
    if name in ("BuildError", "build"):  # they were released under this package's name
        return getattr(importlib.import_module("trtparity.shipping"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
