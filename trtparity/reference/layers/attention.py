"""Attention, and the layers that usually surround it."""

import math
from typing import Any

import torch
from torch import Tensor

from ..dtypes import saturate, widen
from ..registry import known, layer
from ..slices import in_slices


@layer("ATTENTION_INPUT")
def attention(layer: Any, query: Tensor, key: Tensor, value: Tensor, *extras: Tensor | None) -> Tensor:
    """The whole attention. TensorRT does not scale the scores: the query arrives scaled."""
    settings = layer.attention
    for form in ("query_form", "key_value_form"):
        if hasattr(settings, form):
            known(getattr(settings, form), "PADDED_BHND")
    given = {layer.get_input(slot).name: extra for slot, extra in enumerate(extras, 3) if extra is not None}

    def optional(attribute: str) -> Tensor | None:
        tensor = getattr(settings, attribute, None) if given else None
        return None if tensor is None else given[tensor.name]

    query, key, value = widen(query), widen(key), widen(value)
    if key.shape[1] != query.shape[1]:  # several query heads share one key head
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    mask, lengths = optional("mask"), optional("key_value_lengths")
    if lengths is not None:  # a sequence ends at its length, whatever lies in the memory behind it
        value = value.where(torch.arange(value.shape[2])[:, None] < lengths.reshape(-1, 1, 1, 1), 0)
    is_softmax = known(settings.norm_op, "SOFTMAX", "NONE") == "SOFTMAX"
    queries, keys = query.shape[2], key.shape[2]

    def attended(rows: slice) -> Tensor:
        scores = query[:, :, rows] @ key.mT
        hidden = hidden_keys(settings, rows, queries, keys, lengths)
        if mask is not None:
            own = mask[..., rows, :] if mask.ndim > 1 and mask.shape[-2] == queries else mask
            if mask.dtype == torch.bool:
                hidden.append(~own)
            else:
                scores += own
        if hidden and not is_softmax:
            raise NotImplementedError("hiding keys without a softmax is not implemented")
        for places in hidden:
            scores.masked_fill_(places, -math.inf)
        weights = scores.softmax(-1) if is_softmax else scores
        if (scale := optional("normalization_quantize_scale")) is not None:
            codes = saturate(weights / scale.float(), settings.normalization_quantize_to_type.name)
            weights = codes.float() * scale.float()
        return weights @ value

    # In slices of queries, so that memory is linear in the length.
    batch = torch.broadcast_shapes(query.shape[:2], key.shape[:2])
    result = query.new_empty((*batch, queries, value.shape[3]))
    return in_slices(result, 2, math.prod(batch) * queries * keys, attended)


def hidden_keys(settings: Any, rows: slice, queries: int, keys: int, lengths: Tensor | None) -> list[Tensor]:
    """Masks of the keys that these queries may not see, because they are padding or lie in their future."""
    if hasattr(settings, "causal_kind"):
        causal = known(settings.causal_kind, "NONE", "UPPER_LEFT", "LOWER_RIGHT")
    else:
        causal = "UPPER_LEFT" if settings.causal else "NONE"
    valid = keys if lengths is None else lengths.reshape(-1, 1, 1, 1)
    hidden = [] if lengths is None else [torch.arange(keys) >= valid]
    if causal != "NONE":
        offset = valid - queries if causal == "LOWER_RIGHT" else 0
        hidden.append(torch.arange(keys) > torch.arange(rows.start, rows.stop)[:, None] + offset)
    return hidden


@layer("ATTENTION_OUTPUT")
def attention_output(layer: Any, result: Tensor) -> Tensor:
    return result


@layer("ROTARY_EMBEDDING")
def rotary_embedding(
    layer: Any, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
) -> Tensor:
    width = layer.rotary_embedding_dim or x.shape[-1]
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos, sin = (widen(table)[:, None, :, : width // 2] for table in (cos, sin))
    if layer.interleaved:
        first, second = slice(0, width, 2), slice(1, width, 2)
    else:
        first, second = slice(0, width // 2), slice(width // 2, width)
    x = widen(x)
    result = x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


@layer("KV_CACHE_UPDATE")
def kv_cache_update(
    layer: Any, cache: Tensor, update: Tensor, starts: Tensor, lengths: Tensor | None = None
) -> Tensor:
    """An engine updates the cache in place. Here the input stays as it was."""
    known(layer.cache_mode, "LINEAR")
    if hasattr(layer, "update_form"):
        known(layer.update_form, "PADDED_BHND")
    result = cache.clone()
    for sequence, tokens, start in zip(result, update, starts.tolist(), strict=True):
        if not 0 <= start <= sequence.shape[1] - tokens.shape[1]:
            raise IndexError(f"{tokens.shape[1]} tokens at {start} do not fit a cache of {sequence.shape[1]}")
        sequence[:, start : start + tokens.shape[1]] = tokens
    return result
