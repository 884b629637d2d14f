"""The layers for one token beside a KV cache."""

from __future__ import annotations

from typing import Any

import torch

from trtparity._host.loading import upstream
from trtparity.converters.net import Net, Tensor
from trtparity.graph.cache_ops import ATTEND, WRITE_CACHE
from trtparity.graph.nodes import value_of
from trtparity.graph.sizes import size_range
from trtparity.registry import converter


@converter(WRITE_CACHE)
def convert_write_cache(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Tensor:
    """Through Torch-TensorRT, whose runtime must learn that the result aliases the input."""
    net, (cache, new, starts) = Net(ctx, name), args
    net.report("native", "the engine updates the cache in place")
    new, starts = _inside_the_cache(net, net.tensor(new), net.tensor(starts, torch.int64))
    add_layer = upstream("dynamo.conversion.impl.slice_scatter:emit_kv_cache_update_layer", since=(2, 14))
    return add_layer(ctx, name, cache, new, net.cast(starts, torch.int32))


def _inside_the_cache(net: Net, new: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The layer tests no position, and would write past the cache's ends."""
    length, shape = value_of(net.node.args[0]).shape[2], value_of(net.node.args[1]).shape
    sizes, most = net.sizes_of(new, shape), size_range(shape[2])[1]
    if most is None or most > length:
        sizes[2] = length if isinstance(sizes[2], int) else net.binary("MIN", sizes[2], length)
        new = net.add("slice", new, [0] * 4, [0] * 4, [1] * 4, inputs={2: net.sizes(sizes)})
    if isinstance(count := sizes[2], int):
        last_start = length - count
    else:
        last_start = net.binary("SUB", net.scalar(length, torch.int64, 1), count)
    return new, net.binary("MAX", net.binary("MIN", starts, last_start), 0)


@converter(ATTEND)
def convert_attend(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Tensor:
    net, (*tensors, scale) = Net(ctx, name), args
    net.report("native", "one kernel reads the keys and values without copying them")
    query, key, value, mask, lengths = (None if each is None else net.tensor(each) for each in tensors)
    # The layer does not scale, and a 16-bit type would round the factor.
    # It is no constant, since the builder crashes where it moves one constant factor into two attentions.
    factor = net.filled(float(scale), torch.float32, net.rank(query))
    query = net.cast(net.binary("PROD", net.cast(query, torch.float32), factor), net.dtype(query))
    softmax, unmasked = net.trt.AttentionNormalizationOp.SOFTMAX, net.trt.CausalMaskKind.NONE
    attention = net.network.add_attention_v2(query, key, value, softmax, unmasked)
    attention.decomposable = True
    if mask is not None:
        attention.mask = mask
    if lengths is not None:
        attention.key_value_lengths = net.cast(lengths, torch.int32)
    return attention.get_output(0)
