"""The `Lossy` marks that belong to an op itself, whichever converter it gets."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trtparity.converters.scans.bounds import SCAN_LOSSES
from trtparity.graph.constants import Constants
from trtparity.graph.marks import LOSSY, ORIGIN, SOFTMAX_SCALE, Lossy
from trtparity.graph.nodes import bind_arguments, packet, value_of
from trtparity.graph.running import call_target

aten = torch.ops.aten

_EMPTY = (aten.empty, aten.empty_like, aten.empty_permuted, aten.empty_strided, aten.new_empty)
_UNINITIALISED = "it is uninitialised memory"


def mark_losses(nodes: dict[str, Node], constants: Constants, lowered: Iterable[Node]) -> None:
    """Marks the model's own `nodes`, also with what lowering has declared for them."""
    from_empty: set[Node] = set()
    for node in nodes.values():
        if packet(node) in _EMPTY:
            from_empty.add(node)
            node.meta[LOSSY] = Lossy(_UNINITIALISED, lambda *_: torch.inf, is_total=True)
        elif constants.is_known(node) and not from_empty.isdisjoint(node.all_input_nodes):
            from_empty.add(node)
            node.meta[LOSSY] = Lossy(_UNINITIALISED, functools.partial(_never_written, node, constants))
        elif node.target in SCAN_LOSSES and value_of(node).is_floating_point():
            node.meta[LOSSY] = SCAN_LOSSES[node.target]
    for node in (each for each in lowered if ORIGIN in each.meta):
        own = nodes[node.meta[ORIGIN].name]
        if scale := node.meta.get(SOFTMAX_SCALE):
            bound = functools.partial(_fp8_softmax_error, own, scale)
            own.meta[LOSSY] = Lossy("the FP8 attention kernel rounds the softmax", bound)
        elif loss := node.meta.get(LOSSY):
            own.meta[LOSSY] = loss


def _never_written(root: Node, constants: Constants, *_: Any) -> Tensor:
    """Infinite for the elements of a constant that change with what its empty tensors hold, else 0."""

    def with_memory_of(fill: float) -> Tensor:
        def compute(node: Node, args: Any, kwargs: Any) -> Any:
            value = call_target(node, args, kwargs)
            return value.copy_(torch.tensor(fill)) if packet(node) in _EMPTY else value

        result = constants.value(root, compute)
        return torch.as_tensor(result[0] if isinstance(result, tuple | list) else result)

    first, *others = map(with_memory_of, (0, 1, torch.inf, -torch.inf, torch.nan))
    is_fixed = torch.stack([(each == first) | (each.isnan() & first.isnan()) for each in others]).all(0)
    return torch.where(is_fixed, 0, torch.inf)


def _fp8_softmax_error(
    node: Node, scale: float, args: Any, kwargs: Any, result: Tensor
) -> tuple[Tensor, Tensor]:
    """What that rounding changes, and what it may change besides at a tie."""
    given = bind_arguments(node.target, args, kwargs)
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    mask = given.get("attn_mask", given.get("attn_bias"))
    softmax = aten.scaled_dot_product_attention(
        *(query, key, torch.eye(value.shape[-2]).expand(*value.shape[:-1], -1)),  # whatever the masks
        mask if mask is None or mask.dtype == torch.bool else mask.float(),
        is_causal=given.get("is_causal", False),
        scale=given.get("scale"),
    )
    step = torch.tensor(scale, dtype=result.dtype).float()
    window = 2 * torch.finfo(result.dtype).eps  # the scaled query is rounded first
    low, rounded, high = (
        (softmax * factor / step).clamp(max=448).to(torch.float8_e4m3fn).float() * step
        for factor in (1 - window, 1, 1 + window)
    )
    return (rounded - softmax) @ value, 2 * ((high - low).square() @ value.square()).sqrt()
