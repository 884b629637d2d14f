"""4-bit codes, two per byte along the last axis, the even element in the low nibble."""

from __future__ import annotations

import torch

from trtparity.quant.formats import Format


def _values_by_nibble(format: Format) -> torch.Tensor:
    if format.is_integer:
        return torch.cat([torch.arange(8), torch.arange(-8, 0)]).to(format.storage)
    return torch.cat([format.magnitudes(), -format.magnitudes()]).to(format.storage)


def _look_up(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """Plain indexing would first widen every byte of `index` to int64."""
    return table.index_select(0, index.flatten().int()).view(index.shape)


def pack(codes: torch.Tensor, format: Format) -> torch.Tensor:
    if codes.dim() == 0 or codes.shape[-1] % 2:
        raise ValueError(f"cannot pack shape {tuple(codes.shape)}; pad the last axis to an even size")
    nibble_by_byte = torch.zeros(256, dtype=torch.uint8, device=codes.device)
    stored = _values_by_nibble(format).view(torch.uint8).to(codes.device)
    nibble_by_byte[stored.long()] = torch.arange(16, dtype=torch.uint8, device=codes.device)
    raw = codes.view(torch.uint8)
    nibbles = raw & 15 if format.is_integer else _look_up(nibble_by_byte, raw)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def unpack(packed: torch.Tensor, format: Format) -> torch.Tensor:
    stored = _values_by_nibble(format).view(torch.uint8).to(packed.device)
    pairs = torch.stack([stored.repeat(16), stored.repeat_interleave(16)], dim=-1)
    both = _look_up(pairs.view(torch.int16).flatten(), packed)
    return both.unsqueeze(-1).view(torch.uint8).flatten(-2).view(format.storage)


def cpu_tiled_codes(packed: torch.Tensor) -> torch.Tensor:
    """The codes, -8 to 7 with a row for each output, of a weight for `_weight_int4pack_mm_for_cpu`.

    The packing follows the CPU's vector width, so the op itself is asked for them.
    """
    inputs, group = 2 * packed.shape[1], 32
    unit = torch.tensor([1.0, 0.0], dtype=torch.float32).repeat(inputs // group, len(packed), 1)
    parts = torch.eye(inputs, dtype=torch.float32).split(256)
    rows = (torch.ops.aten._weight_int4pack_mm_for_cpu(part, packed, group, unit) for part in parts)
    return torch.cat([each.to(torch.int8) for each in rows]).t().contiguous()


def cuda_tiled_codes(packed: torch.Tensor) -> torch.Tensor:
    """The same for `_weight_int4pack_mm`, whose words follow the tiles of NVIDIA's tensor cores.

    A word holds four pairs of one output, 8 inputs apart: their first codes, and then their second.
    Four lanes in a row have neighbouring pairs, and eight such groups have neighbouring outputs.
    """
    tiles, blocks, _, words = packed.shape
    octets = packed.contiguous().view(torch.uint8)
    nibbles = torch.stack([octets & 15, octets >> 4], -1).view(tiles, blocks, 8, 4, words, 2, 4)
    return nibbles.permute(0, 2, 1, 4, 6, 3, 5).reshape(8 * tiles, -1).to(torch.int8) - 8
