"""The two ops of decoding beside a KV cache. Saved programs may hold them: only append arguments."""

from __future__ import annotations

import math

import torch
from torch import Tensor


@torch.library.custom_op("trtparity::write_cache", mutates_args=())
def write_cache(cache: Tensor, new: Tensor, starts: Tensor) -> Tensor:
    """A cache of (batch, heads, positions, size), with `new` written from each row's start on."""
    positions = starts.view(-1, 1, 1, 1) + torch.arange(new.shape[2], device=new.device).view(-1, 1)
    return cache.scatter(2, positions.expand(new.shape), new).contiguous()


@torch.library.custom_op("trtparity::attend", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, lengths: Tensor | None, scale: float
) -> Tensor:
    """Attention to each row's first `lengths` keys, by grouped heads. A query that sees no key gets NaN."""
    key, value = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.float() @ key.mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if lengths is not None:
        is_filled = torch.arange(key.shape[2], device=key.device) < lengths.view(-1, 1, 1, 1)
        scores, value = scores.where(is_filled, -math.inf), value.where(is_filled.mT, 0)
    return (scores.softmax(-1) @ value).to(query.dtype)


write_cache.register_fake(lambda cache, *_: cache.new_empty(cache.shape))
attend.register_fake(lambda query, *_: query.new_empty(query.shape))

WRITE_CACHE = torch.ops.trtparity.write_cache.default
ATTEND = torch.ops.trtparity.attend.default
