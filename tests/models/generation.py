"""A decoder as two engines: one reads left-padded prompts, and one adds a token. Each also samples."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.export import Dim
from transformers import DynamicCache, StaticCache

import trtparity
from trtparity.testing import without_gpu

MOST_TOKENS, MOST_PROMPTS = 128, 4
CANDIDATES = 1024
"""TensorRT sorts at most 3,840 elements."""


def sample(logits: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """Top-p sampling, which is greedy at 0. An engine draws no random numbers, so they are an input."""
    chances, tokens = logits.float().softmax(-1).topk(min(CANDIDATES, logits.shape[-1]))
    so_far = chances.cumsum(-1)
    last = (so_far[:, :-1] < top_p).sum(-1, keepdim=True)
    chosen = (so_far < uniform * so_far.gather(-1, last)).sum(-1, keepdim=True)
    return tokens.gather(-1, chosen)


class Step(torch.nn.Module):
    """Reads tokens, and returns the next one and the cache. `mask` covers all tokens so far."""

    def __init__(self, model: torch.nn.Module, kind: str) -> None:
        super().__init__()
        self.model, self.is_static = model, kind == "static"

    def empty_cache(self, batch: int) -> list[Tensor]:
        config = self.model.config
        shape = (batch, config.num_key_value_heads, MOST_TOKENS, config.head_dim)
        count = 2 * config.num_hidden_layers if self.is_static else 0
        return [torch.zeros(shape, dtype=self.model.dtype, device=self.model.device) for _ in range(count)]

    def forward(
        self, tokens: Tensor, mask: Tensor, top_p: Tensor, uniform: Tensor, past: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        config, seen = self.model.config, mask.shape[1] - tokens.shape[1]
        cache = StaticCache(config, MOST_TOKENS) if self.is_static else DynamicCache(config=config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=False):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if self.is_static:
                layer.cumulative_length = layer.cumulative_length + seen
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, seen:]
        logits = self.model(tokens, mask, positions, cache, use_cache=True, logits_to_keep=1).logits
        past = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        return sample(logits[:, -1], top_p, uniform), past


class Generator:
    """Compiles for any number of prompts up to `MOST_PROMPTS`, and any length up to `MOST_TOKENS`."""

    def __init__(self, model: torch.nn.Module, kind: str) -> None:
        self.step = step = Step(model, kind)
        mask = torch.ones(2, 8, dtype=torch.int64, device=model.device)
        choices = (torch.ones(1, device=model.device), torch.ones(2, 1, device=model.device))
        batch, length = Dim("batch", min=1, max=MOST_PROMPTS), Dim("length", min=1, max=MOST_TOKENS - 1)
        prompts = (mask.clone(), mask, *choices, step.empty_cache(2))
        rows = {0: batch, 1: length}
        self.prefill = compiled(step, prompts, (rows, rows, {}, {0: batch}, [{0: batch}] * len(prompts[4])))
        token, past = step(*prompts)
        cached = [{0: batch} if step.is_static else {0: batch, 2: length}] * len(past)
        self.decode = compiled(
            step,
            (token, torch.cat([mask, mask[:, :1]], 1), *choices, [x.contiguous() for x in past]),
            ({0: batch}, {0: batch, 1: length + 1}, {}, {0: batch}, cached),
        )

    def __call__(self, tokens: Tensor, mask: Tensor, count: int, top_p: float = 0.0) -> Tensor:
        engine, past, written = self.prefill, self.step.empty_cache(len(tokens)), []
        for _ in range(count):
            uniform = torch.rand(len(tokens), 1, device=tokens.device)
            tokens, past = engine(tokens, mask, uniform.new_tensor([top_p]), uniform, past)
            engine, mask = self.decode, torch.cat([mask, torch.ones_like(tokens)], 1)
            written.append(tokens)
        return torch.cat(written, 1)


def compiled(step: Step, args: tuple, shapes: tuple) -> torch.nn.Module:
    """One engine, or an error. Without a GPU, the evaluator runs its network."""
    program = torch.export.export(step, args, dynamic_shapes=shapes)
    with trtparity.enabled(), nullcontext() if torch.cuda.is_available() else without_gpu():
        import torch_tensorrt

        return torch_tensorrt.dynamo.compile(program, arg_inputs=args[:4], require_full_compilation=True)
