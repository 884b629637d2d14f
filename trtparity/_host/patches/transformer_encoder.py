"""Makes a trace of `nn.TransformerEncoder` give zeros for padded tokens, as eager's fast path does."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import TransformerEncoder

from trtparity._host.patching import replaced


def _would_skip_padding(encoder: TransformerEncoder, src: Tensor) -> bool:
    """The conditions of PyTorch's fast path that do not depend on the mask."""
    first = encoder.layers[0]
    tensors = [src, *first.parameters()]
    return (
        torch.backends.mha.get_fastpath_enabled()
        and encoder.use_nested_tensor
        and not first.training
        and src.dim() == 3
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        # A quantization library's own kind of tensor turns the fast path off.
        and not any(hasattr(type(each), "__tensor_flatten__") for each in tensors)
    )


def patch() -> AbstractContextManager[None]:
    stock_forward = TransformerEncoder.forward

    def forward(
        self: TransformerEncoder,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        padding = src_key_padding_mask
        has_only_padding = padding is not None and mask is None and not is_causal
        if not (torch.compiler.is_compiling() and has_only_padding and _would_skip_padding(self, src)):
            return stock_forward(self, src, mask, padding, is_causal)
        assert padding is not None
        is_padded = padding != 0
        # Eager takes the slow path, for the whole batch, if any row has a token after its padding.
        is_skipped = is_padded & ((is_padded.cumsum(1) > 0) == is_padded).all()
        if padding.is_floating_point():
            padding = padding.masked_fill(is_skipped, -math.inf)
        output = src
        for layer in self.layers:
            output = layer(output, src_key_padding_mask=padding)
        output = output.masked_fill(is_skipped.unsqueeze(-1), 0)
        return output if self.norm is None else self.norm(output)

    return replaced(TransformerEncoder, "forward", forward)
