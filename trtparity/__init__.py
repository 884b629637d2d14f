"""Scans and quantized models in Torch-TensorRT that compute what eager PyTorch computes.

Importing it registers our ops, so that saved programs load. All else loads on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from trtparity._version import __version__
from trtparity.graph import cache_ops  # noqa: F401 - it registers its ops
from trtparity.quant import Rounding, dequantize, quantize
from trtparity.registry import Refusal, converter, frontend, repair, unregister

if TYPE_CHECKING:
    from trtparity import ptq, reference, testing
    from trtparity.checking import check
    from trtparity.converters.net import Net
    from trtparity.lowering.rewriter.recorder import is_constant
    from trtparity.plugin import disable, enable, enabled
    from trtparity.preparing import prepare
    from trtparity.report import Report
    from trtparity.shipping import BuildError, build, load, save

_HOMES = {
    "BuildError": "shipping",
    "Net": "converters.net",
    "Report": "report",
    "build": "shipping",
    "check": "checking",
    "disable": "plugin",
    "enable": "plugin",
    "enabled": "plugin",
    "is_constant": "lowering.rewriter.recorder",
    "load": "shipping",
    "prepare": "preparing",
    "save": "shipping",
}

__all__ = [
    "BuildError",
    "Net",
    "Refusal",
    "Report",
    "Rounding",
    "__version__",
    "build",
    "check",
    "converter",
    "dequantize",
    "disable",
    "enable",
    "enabled",
    "frontend",
    "is_constant",
    "load",
    "prepare",
    "ptq",
    "quantize",
    "reference",
    "repair",
    "save",
    "testing",
    "unregister",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
