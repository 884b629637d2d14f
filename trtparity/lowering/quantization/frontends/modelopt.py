"""NVIDIA ModelOpt's `tensorrt.quantize_op`: a quantize and its dequantize in one, from a tensor's `amax`."""

from __future__ import annotations

import torch
from torch import Tensor

from trtparity.lowering.quantization.frontends.parameters import broadcast
from trtparity.lowering.rewriter.recorder import is_constant
from trtparity.quant import FORMATS, Rounding, dequantize, quantize
from trtparity.quant.formats import integer_format_for
from trtparity.registry import Refusal, frontend

_RULE = Rounding(scaling="multiply")
_FP8_LIMIT = FORMATS["fp8"].highest


@frontend("tensorrt.quantize_op")
def quantize_op(
    x: Tensor,
    amax: Tensor | None,
    num_bits: int,
    exponent_bits: int,
    unsigned: bool,
    narrow_range: bool,
    trt_high_precision_dtype: str | None = None,
    block_size: int | None = None,
    axis: int | None = None,
) -> Tensor:
    if (num_bits, exponent_bits) == (8, 4):
        return _through_fp8(x, amax)
    if amax is None or num_bits + unsigned > 32:
        raise Refusal(
            "ModelOpt's integer quantization needs an amax and at most 32 bits; calibrate the model"
        )
    amax = broadcast(amax.float(), x)
    if is_constant(amax) and (amax < 0).any():
        raise Refusal("its amax is negative, which ModelOpt rejects too; calibrate the model again")
    qmax = 2 ** (num_bits - 1 + unsigned) - 1
    qmin = 0 if unsigned else -qmax if narrow_range else -qmax - 1
    is_weight = is_constant(x) and is_constant(amax)
    format = (
        "int4" if is_weight and FORMATS["int4"].holds(qmin, qmax) else integer_format_for(qmin, qmax).name
    )

    # ModelOpt multiplies by the steps per unit, and divides by them on the way back.
    vanishes, steps = amax <= 2.0**-24, _full(float(qmax), amax) / amax
    codes = quantize(
        x, torch.where(vanishes, _full(0.0, amax), steps), format=format, qmin=qmin, qmax=qmax, rounding=_RULE
    )
    return dequantize(
        codes, torch.where(vanishes, _full(1.0, amax), steps), format=format, dtype=x.dtype, divide=True
    )


def _through_fp8(x: Tensor, amax: Tensor | None) -> Tensor:
    steps = _full(1.0, x)
    if amax is not None:
        amax = broadcast(amax.float(), x)
        amax = torch.where(amax <= _FP8_LIMIT / torch.finfo(torch.float32).max, steps, amax)
        steps = amax.reciprocal() * _FP8_LIMIT  # what PyTorch makes of `448.0 / amax`
    return dequantize(quantize(x, steps, format="fp8", rounding=_RULE), steps.reciprocal(), dtype=x.dtype)


def _full(value: float, like: Tensor) -> Tensor:
    return torch.full([1] * like.dim(), value, dtype=torch.float32, device=like.device)
