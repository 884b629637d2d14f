"""Decoder layers that keep a KV cache, in the ways that people write them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim
from torch.nn import Linear, RMSNorm, functional

SIZE = 64


def by_index_copy(cache: Tensor, new: Tensor, position: Tensor) -> Tensor:
    return cache.index_copy_(2, position, new)


def by_indexing(cache: Tensor, new: Tensor, position: Tensor) -> Tensor:
    cache[:, :, position] = new
    return cache


def by_growing(cache: Tensor, new: Tensor, position: Tensor) -> Tensor:
    return torch.cat([cache, new], 2)


def by_expanding(x: Tensor, times: int) -> Tensor:
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, times, length, size).reshape(batch, heads * times, length, size)


def by_interleaving(x: Tensor, times: int) -> Tensor:
    return x.repeat_interleave(times, 1)


def by_matmuls(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    scores = (query @ key.transpose(2, 3) / query.shape[3] ** 0.5).masked_fill(~mask, -torch.inf)
    return scores.float().softmax(-1).to(query.dtype) @ value


class Layer(torch.nn.Module):
    """Llama's, without the rotary embedding. It takes its cache, or keeps it in buffers of that shape."""

    def __init__(
        self,
        hidden: int = 1024,
        write: Callable[..., Tensor] = by_index_copy,
        repeat: Callable[..., Tensor] = by_expanding,
        attend: Callable[..., Tensor] = functional.scaled_dot_product_attention,
        buffers: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.write, self.repeat, self.attend, inner = write, repeat, attend, hidden * 11 // 4
        self.norms = torch.nn.ModuleList(RMSNorm(hidden, 1e-5) for _ in range(2))
        self.query, self.key, self.value, self.out = (
            Linear(hidden, hidden // n, False) for n in (1, 4, 4, 1)
        )
        self.gate, self.up, self.down = (
            Linear(hidden, inner, False),
            Linear(hidden, inner, False),
            Linear(inner, hidden, False),
        )
        for name in ("keys", "values") if buffers else ():
            self.register_buffer(name, torch.zeros(buffers))
        self.half().eval()

    def forward(self, x: Tensor, position: Tensor, mask: Tensor, past: list[Tensor]) -> Any:
        normed = self.norms[0](x)
        query, *new = (
            each(normed).unflatten(2, (-1, SIZE)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        past = [
            self.write(*pair, position) for pair in zip(past or (self.keys, self.values), new, strict=True)
        ]
        attended = self.attend(query, *(self.repeat(each, 4) for each in past), mask[:, None, None])
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        x = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return (x, past) if self.write is by_growing else x


def one_token(
    layer: Layer, batch: int, positions: int, is_dynamic: bool = False
) -> tuple[tuple[Any, ...], Any]:
    """The arguments at the cache's last position, with left padding; and their dynamic shapes."""
    hidden, grows = layer.query.in_features, layer.write is by_growing
    shape = (batch, hidden // 4 // SIZE, positions - grows, SIZE)
    past = [] if hasattr(layer, "keys") else [torch.randn(shape).half() for _ in range(2)]
    mask = torch.arange(positions) >= torch.arange(batch)[:, None]
    args = (torch.randn(batch, 1, hidden).half(), torch.tensor([positions - 1]), mask, past)
    rows = {0: Dim("batch", min=1, max=8)} if is_dynamic else {}
    length = Dim("length", min=1, max=positions - 1)
    cached, masked = ({2: length}, {1: length + 1}) if grows else ({}, {})
    return args, (rows, None, rows | masked, [rows | cached] * len(past))


def from_transformers(batch: int, positions: int, hidden: int = 1024) -> torch.nn.Module:
    """One layer of Llama behind the library's own wrapper, which keeps a static cache in buffers."""
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    heads = {"num_attention_heads": hidden // SIZE, "num_key_value_heads": hidden // SIZE // 4}
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=hidden, intermediate_size=hidden * 11 // 4, num_hidden_layers=1, **heads
    )
    model = transformers.LlamaForCausalLM(config).half().eval()
    model.generation_config.cache_implementation = "static"
    return TorchExportableModuleWithStaticCache(model, batch, positions, torch.device("cpu"))
