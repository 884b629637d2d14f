"""The attention op, and what is known of its masks."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx import Node

from trtparity.graph.nodes import argument, dtype_of, is_integral, stored_value, value_of
from trtparity.graph.positions import positions
from trtparity.graph.views import behind_views
from trtparity.quant import HALVES

aten = torch.ops.aten

ATTENTION = aten.scaled_dot_product_attention.default
_FILLS = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.full_like.default: 1}
"""Which argument is the value."""


def sees_a_key(mask: Tensor) -> Tensor:
    return (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)


def causal_mask(query: Tensor, key: Tensor) -> Tensor:
    return positions(query, -2) >= positions(key, -2).transpose(-1, -2)


def _fits_into(mask: Any, dtype: torch.dtype) -> bool:
    """Whether that type holds every value that the mask can have."""
    mask, _ = behind_views(mask)
    if dtype_of(mask) in (torch.bool, dtype):
        return True
    if mask.target is aten._to_copy.default:
        return _fits_into(mask.args[0], dtype)
    if mask.target is aten.where.self:
        return all(_fits_into(each, dtype) for each in mask.args[1:])
    with unset_fake_temporarily():
        if mask.op == "get_attr":
            values = stored_value(mask)
        elif mask.target in _FILLS and isinstance(number := mask.args[_FILLS[mask.target]], int | float):
            values = torch.tensor(number, dtype=torch.float64, device="cpu")
        else:
            return False
        return torch.equal(values.to(dtype).to(values.dtype), values)


def has_wider_mask(node: Node) -> bool:
    mask, dtype = argument(node, "attn_mask"), value_of(node).dtype
    return mask is not None and dtype in HALVES and not _fits_into(mask, dtype)


def is_attention_mask(node: Node, example: Any) -> bool:
    """For a model's input. It holds only 0 and 1, and decoders assume that the newest token is no padding."""
    if not is_integral(dtype_of(node)):
        return False
    if "attention_mask" in node.name or (dtype_of(node) != torch.bool and "mask" in node.name):
        return True
    has_values = example is not None and not is_fake(example) and example.dtype != torch.bool
    return has_values and example.dim() == 2 and set(example.unique().tolist()) in ({1}, {0, 1})
