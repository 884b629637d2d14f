"""Gives a dynamic axis without a maximum a range that holds its example.

Torch-TensorRT takes 4,096 times the minimum. That is 0 for a saved program's plain `Dim`.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def bounding_axes() -> AbstractContextManager[None]:
    stock_range = upstream("dynamo.partitioning.common:extract_var_range_info")

    def range_of(*args: Any, **kwargs: Any) -> Any:
        found = stock_range(*args, **kwargs)
        assumed, needed = 4096 * (found.get("min") or 0), 2 * (found.get("opt") or 0)
        if found.get("max") is None and assumed < needed:
            return {**found, "max": max(needed, 4096)}
        return found

    return replaced(upstream("dynamo.partitioning.common:"), "extract_var_range_info", range_of)
