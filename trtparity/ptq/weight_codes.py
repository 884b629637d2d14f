"""Symmetric, per-channel codes for weights, and the nodes that dequantize them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.fx import Node

from trtparity.graph.nodes import value_of
from trtparity.ptq.activation_scales import SMALLEST_SCALE
from trtparity.ptq.layers import Argument, Layer
from trtparity.ptq.program_editor import ProgramEditor
from trtparity.quant import DEQUANTIZE, Format, format_stored_as, quantize


@dataclass(frozen=True)
class Codes:
    codes: torch.Tensor
    scale: torch.Tensor
    """float32, with the rank of the codes."""
    axis: int


def weight_codes(weight: torch.Tensor, axis: int, format: Format) -> Codes:
    others = [other for other in range(weight.dim()) if other != axis]
    largest = weight.abs().amax(others, keepdim=True).float()
    # Any scale suits a channel of zeros. That of the largest channel keeps its int32 bias precise.
    largest = largest.masked_fill(largest == 0, float(largest.max()) or 2**-10)
    scale = (largest / format.highest).clamp(min=SMALLEST_SCALE)
    return Codes(quantize(weight, scale, format=format.name, qmin=-format.highest), scale, axis)


class WeightWriter:
    """Replaces float constants by codes. Layers that share a weight share its codes too."""

    def __init__(self, editor: ProgramEditor) -> None:
        self._draft = editor
        self._written: dict[tuple[Node, int, Format], tuple[Node, Codes]] = {}

    def quantize_weight(
        self, layer: Layer, format: Format, *, pt2e: bool = False, encode: Callable[[], Codes] | None = None
    ) -> Codes:
        """Rounds to nearest, unless `encode` gives the codes."""
        key = layer.weight.get(), layer.axis, format
        if key not in self._written:
            codes = (
                encode()
                if encode
                else weight_codes(self._draft.value(layer.weight.get()), layer.axis, format)
            )
            self._written[key] = self.write(layer.weight, f"{layer.name}.weight", codes, pt2e=pt2e), codes
        node, codes = self._written[key]
        layer.weight.set(node)
        return codes

    def write(self, argument: Argument, name: str, codes: Codes, *, pt2e: bool) -> Node:
        """Fills `argument` with dequantized `codes`: by PT2E's op, or else by trtparity's."""
        editor, dtype = self._draft, value_of(argument.get()).dtype
        format = format_stored_as(codes.codes.dtype)
        stored = editor.add_buffer(f"{name}_codes", codes.codes)
        scale = editor.add_buffer(f"{name}_scale", codes.scale.flatten() if pt2e else codes.scale)
        if pt2e:
            zeros = editor.add_buffer(f"{name}_zero_point", torch.zeros_like(codes.scale).flatten().long())
            op = torch.ops.quantized_decomposed.dequantize_per_channel.default
            args = stored, scale, zeros, codes.axis, -int(format.highest), int(format.highest), format.storage
            node = editor.call(op, *args, before=argument.user, out_dtype=dtype)
        else:
            node = editor.call(
                DEQUANTIZE, stored, scale, None, format.name, dtype, False, before=argument.user
            )
        argument.set(node)
        return node
