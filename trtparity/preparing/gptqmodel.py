"""GPTQModel's layers, as which transformers loads GPTQ and AWQ checkpoints.

Each is a class for one kernel. Those that keep the checkpoint's int32 words are read, and so are the CPU's
after their first call has repacked them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trtparity.preparing.origins import is_from
from trtparity.preparing.stored_weights import Dequantized, in_whole_blocks, store_weight
from trtparity.quant.packing import cpu_tiled_codes

_PLAIN = ("TorchLinear", "TorchQuantLinear", "TorchAtenLinear", "TorchFusedLinear")
_PLAIN_AWQ = ("AwqTorchLinear", "TorchAtenAwqLinear", "TorchCpuAvx512AwqLinear", "TorchFusedAwqLinear")
_KEEPING_AWQ_WORDS = ("AwqGEMMLinear", "AwqGEMMTritonLinear")
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of its eight outputs is."""
_RELOAD = (
    "load the model with device_map='cpu', or with GPTQConfig(bits=..., backend='gptq_torch') or "
    "AwqConfig(backend='torch_awq') as its quantization_config, and prepare it before its first call"
)


class CastingLinear(torch.nn.Linear):
    """As the library's layers, it takes activations of any float type."""

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return torch.nn.functional.linear(x, self.weight.to(x.dtype), bias)


def applies_to(module: torch.nn.Module) -> bool:
    return is_from(module, "gptqmodel", "GPTQQuantLinear", "AWQuantLinear", "PackableQuantLinear")


def prepared(module: Any) -> torch.nn.Module:
    _require_a_plain_layer(module)
    codes, zero_points, order = _read(module)
    format, middle = ("int4", 8) if module.bits <= 4 else ("int8", 128)
    group = module.group_size if 0 < module.group_size < module.in_features else module.in_features
    scales, zero_points = (
        in_whole_blocks(each, codes.shape, (1, group))
        for each in (module.scales.t(), (zero_points - middle).to(torch.int8))
    )
    decoder = Dequantized(format, scales.dtype, scales, zero_points if zero_points.any() else None)
    layer = CastingLinear(module.in_features, module.out_features, bias=False, device="meta")
    if module.bias is not None:
        layer.bias = torch.nn.Parameter(module.bias.clone(), requires_grad=False)
    store_weight(layer, decoder.stored((codes - middle).to(torch.int8)), decoder, order)
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        for kind in (name, f"{name}_with_kwargs"):
            setattr(layer, kind, getattr(module, kind))
    return layer.train(module.training)


def _require_a_plain_layer(module: Any) -> None:
    kind = type(module).__name__
    is_rotated = getattr(module, "online_full_had", False) or getattr(module, "online_partial_had", False)
    if getattr(module, "adapter", None) or is_rotated or is_from(module, "gptqmodel", "ParoLinear"):
        raise ValueError(f"this {kind} has an adapter or rotates its input; use a checkpoint without either")
    if "Embedding" in kind or not is_from(module, "gptqmodel", *_PLAIN, *_PLAIN_AWQ, *_KEEPING_AWQ_WORDS):
        raise ValueError(f"{kind} keeps its weight in the layout of one GPU kernel; {_RELOAD}")
    if module.qweight.is_meta:
        raise ValueError("its weight is not loaded, or is offloaded; load the model onto one device")


def _read(module: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes and zero points with a row for each output, and the inputs in the order of their groups."""
    is_awq = is_from(module, "gptqmodel", "AWQuantLinear")
    outputs, inputs, bits = module.out_features, module.in_features, module.bits
    order = None if is_awq else _order(module)
    if module.qweight.dtype != torch.int32 or module.qzeros.dtype != torch.int32:
        return *_read_repacked(module), order
    if getattr(module, "planar", False) or (is_awq and bits != 4):
        raise ValueError(f"its {bits}-bit layout is not known; use a checkpoint in GPTQ's or AWQ's usual one")
    if is_awq:
        codes, zero_points = (
            _unpacked(words, bits).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).t()
            for words in (module.qweight, module.qzeros)
        )
    else:  # loading has added the 1 that the first format takes from each zero point
        codes, zero_points = _unpacked(module.qweight.t(), bits)[:, order], _unpacked(module.qzeros, bits).t()
    return codes[:outputs, :inputs], zero_points[:outputs], order


def _order(module: Any) -> Tensor:
    groups, order = module.g_idx.long().sort(stable=True)
    size = module.group_size if module.group_size > 0 else module.in_features
    if not torch.equal(groups, torch.arange(module.in_features, device=groups.device) // size):
        raise ValueError("its groups differ in size, which no kernel reads; quantize the model again")
    return order


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Each row is a stream of bits, the lowest first. A 3-bit code may straddle two bytes."""
    stream = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1))
    starts = torch.arange(0, 32 * words.shape[1] - bits + 1, bits, device=words.device)
    pairs = stream[:, starts // 8].short() | stream[:, starts // 8 + 1].short() << 8
    return pairs >> (starts % 8).short() & (2**bits - 1)


def _read_repacked(module: Any) -> tuple[Tensor, Tensor]:
    """For PyTorch's CPU kernel, the library sorts the inputs, and stores `(8 - zero point) * scale`."""
    if getattr(module, "scales_and_zeros", None) is None or not module.qweight.is_cpu:
        raise ValueError(f"its first call has repacked its weight for one kernel; {_RELOAD}")
    steps = (module.qzeros.float() / module.scales.float()).nan_to_num(0, 0, 0).round()
    return cpu_tiled_codes(module.qweight).short() + 8, (8 - steps).t().short()
