"""The types that TensorRT cannot compute on, and what to tell a user whose node has one."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from trtparity.graph.nodes import dtype_name

UNSUPPORTED = (torch.float64, torch.int16, torch.uint16, torch.uint8)


def result_dtypes(node: Node) -> list[Any]:
    """None for a result that is no tensor."""
    value = node.meta.get("val")
    return [getattr(each, "dtype", None) for each in (value if isinstance(value, tuple | list) else [value])]


def has_unsupported_dtype(node: Node) -> bool:
    return any(each in UNSUPPORTED for each in result_dtypes(node))


def dtype_refusal(node: Node, settings: Any) -> str | None:
    """The reason, if the node takes or gives an unsupported type."""
    dtypes = (dtype for each in (node, *node.all_input_nodes) for dtype in result_dtypes(each) if dtype)
    dtypes = (each for each in dtypes if each != torch.float64 or not settings.truncate_double)
    return next((why_unsupported(each) for each in dtypes if each in UNSUPPORTED or each.is_complex), None)


def why_unsupported(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        return "TensorRT has no complex numbers"
    if dtype == torch.float64:
        return "TensorRT has no float64; pass truncate_double=True to compute in float32"
    return f"TensorRT cannot compute on {dtype_name(dtype)}; use int32 there"
