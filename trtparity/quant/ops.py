"""`trtparity.quantize` and `trtparity.dequantize`, the ops that every source library is lowered to.

Saved programs hold these schemas: only append arguments, with defaults.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from trtparity.quant.blocks import blocked_axes, check_blocks, in_blocks, spread
from trtparity.quant.formats import format_named, format_stored_as
from trtparity.quant.packing import unpack
from trtparity.quant.rounding import Rounding
from trtparity.quant.slices import MOST_ELEMENTS, parameter_rows, row_slices

Kernel = Callable[..., torch.Tensor]

_library = torch.library.Library("trtparity", "FRAGMENT")
_library.define(
    "quantize(Tensor x, Tensor scale, Tensor? zero_point, str format, float qmin, float qmax, str rounding)"
    " -> Tensor"
)
_library.define(
    "dequantize(Tensor codes, Tensor scale, Tensor? zero_point, str format, ScalarType dtype, bool divide)"
    " -> Tensor"
)
QUANTIZE = torch.ops.trtparity.quantize.default
DEQUANTIZE = torch.ops.trtparity.dequantize.default


def quantize(
    x: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None = None,
    *,
    format: str = "int8",
    qmin: float | None = None,
    qmax: float | None = None,
    rounding: Rounding | None = None,
) -> torch.Tensor:
    """`clamp(round(x / scale) + zero_point, qmin, qmax)`, one code per element.

    `scale` and `zero_point` have the rank of `x`. The range defaults to the format's.
    """
    element_format = format_named(format)
    qmin, qmax = (
        element_format.lowest if qmin is None else qmin,
        element_format.highest if qmax is None else qmax,
    )
    codes: torch.Tensor = QUANTIZE(
        x, scale, zero_point, format, float(qmin), float(qmax), str(rounding or Rounding())
    )
    return codes


def dequantize(
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None = None,
    *,
    format: str | None = None,
    dtype: torch.dtype = torch.float32,
    divide: bool = False,
) -> torch.Tensor:
    """`(codes - zero_point) * scale`, computed in the scale's dtype and then cast to `dtype`.

    `format` defaults to the one that uses all bits of `codes.dtype`; a 4-bit format in uint8 is packed.
    With `divide`, the scale divides instead.
    """
    format = format or format_stored_as(codes.dtype).name
    values: torch.Tensor = DEQUANTIZE(codes, scale, zero_point, format, dtype, divide)
    return values


def product_dtype(scale_dtype: torch.dtype) -> torch.dtype:
    """The dtype in which `dequantize` multiplies. PyTorch has no arithmetic in 8-bit floats such as E8M0."""
    return torch.float32 if scale_dtype.itemsize == 1 else scale_dtype


def unpacked_shape(codes: torch.Tensor, format: str) -> list[int]:
    shape = list(codes.shape)
    if format_named(format).is_packed(codes.dtype):
        shape[-1] *= 2
    return shape


def _check_parameters(shape: list[int], scale: torch.Tensor, zero_point: torch.Tensor | None) -> None:
    if not scale.is_floating_point():
        raise ValueError(f"the scale is {scale.dtype}; pass a float tensor")
    check_blocks(shape, scale.shape, "scale")
    if zero_point is not None:
        check_blocks(shape, zero_point.shape, "zero point")
        for axis in set(blocked_axes(shape, scale.shape)) & set(blocked_axes(shape, zero_point.shape)):
            if scale.shape[axis] != zero_point.shape[axis]:
                raise ValueError(
                    f"scale and zero point have different blocks on axis {axis}; repeat the coarser"
                )


def _empty_codes(
    x: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    format: str,
    qmin: float,
    qmax: float,
    rounding: str,
) -> torch.Tensor:
    element_format = format_named(format)
    Rounding.parse(rounding)
    if not x.is_floating_point():
        raise ValueError(f"cannot quantize {x.dtype}; pass a float tensor")
    if not element_format.lowest <= qmin <= qmax <= element_format.highest:
        raise ValueError(
            f"{qmin} to {qmax} is no range of {format}; "
            f"stay within {element_format.lowest} to {element_format.highest}"
        )
    _check_parameters(list(x.shape), scale, zero_point)
    return torch.empty_like(x, dtype=element_format.storage)


def _quantize(
    x: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    format: str,
    qmin: float,
    qmax: float,
    rounding: str,
) -> torch.Tensor:
    codes = _empty_codes(x, scale, zero_point, format, qmin, qmax, rounding)
    rounding_rule = Rounding.parse(rounding)

    def compute(x: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None) -> torch.Tensor:
        steps = rounding_rule.scaled(x, spread(scale.to(x.device, product_dtype(scale.dtype)), x.shape))
        zero_point = None if zero_point is None else spread(zero_point.to(x.device), x.shape)
        return rounding_rule.codes(steps, zero_point, format_named(format), qmin, qmax)

    return _filled(codes, compute, x, scale, zero_point)


def _empty_values(
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    format: str,
    dtype: torch.dtype,
    divide: bool,
) -> torch.Tensor:
    element_format = format_named(format)
    if codes.dtype != element_format.storage and not element_format.is_packed(codes.dtype):
        raise ValueError(
            f"{format} codes are stored as {element_format.storage}, not {codes.dtype}; cast them first"
        )
    shape = unpacked_shape(codes, format)
    _check_parameters(shape, scale, zero_point)
    return (
        codes.new_empty(shape, dtype=dtype)
        if element_format.is_packed(codes.dtype)
        else torch.empty_like(codes, dtype=dtype)
    )


def _dequantize(
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    format: str,
    dtype: torch.dtype,
    divide: bool,
) -> torch.Tensor:
    values = _empty_values(codes, scale, zero_point, format, dtype, divide)
    element_format, product = format_named(format), product_dtype(scale.dtype)

    def compute(codes: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor | None) -> torch.Tensor:
        if element_format.is_packed(codes.dtype):
            codes = unpack(codes, element_format)
        if zero_point is not None:
            all_integers = element_format.is_integer and not zero_point.is_floating_point()
            exact = torch.promote_types(
                product, torch.float64 if all_integers and element_format.bits > 16 else torch.float32
            )
            codes = in_blocks(torch.sub, codes.to(exact), zero_point.to(codes.device, exact))
        elif codes.is_cpu and codes.itemsize == 1:
            codes = codes.float()  # exact, and the quickest way to 16 bits
        return in_blocks(
            torch.div if divide else torch.mul, codes.to(product), scale.to(codes.device, product)
        )

    return _filled(values, compute, codes, scale, zero_point)


def _filled(
    result: torch.Tensor, compute: Kernel, data: torch.Tensor, *parameters: torch.Tensor | None
) -> torch.Tensor:
    """On the CPU, a large matrix goes in slices of rows."""
    if not data.is_cpu or data.dim() < 2 or result.numel() <= MOST_ELEMENTS:
        return result.copy_(compute(data, *parameters))
    for rows in row_slices(len(data), result.numel(), fewest=1):
        result[rows] = compute(data[rows], *(parameter_rows(each, len(data), rows) for each in parameters))
    return result


def _implement(name: str, eager: Kernel, fake: Kernel) -> None:
    _library.impl(name, eager, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    # Not torch.library.register_fake: it reads the caller's source, which makes the import slow.
    _library.impl(name, fake, "Meta")


def define(schema: str, eager: Kernel, fake: Kernel) -> Kernel:
    """Adds an op that `prepare` puts into models."""
    name = _library.define(schema)
    _implement(name, eager, fake)
    return getattr(torch.ops.trtparity, name).default


_implement("quantize", _quantize, _empty_codes)
_implement("dequantize", _dequantize, _empty_values)
