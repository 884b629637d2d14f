"""Short spellings of the source libraries' ops, and inputs that sit on rounding ties."""

import torch
import torch.ao.quantization.fx._decomposed

from tests.beside_eager import assert_matches_eager
from tests.support import assert_identical

qd = torch.ops.quantized_decomposed

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def limits(dtype):
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return int(info.min), int(info.max)


def q(x, scale, zero_point=0, dtype=torch.int8, bounds=None):
    return qd.quantize_per_tensor(x, scale, zero_point, *(bounds or limits(dtype)), dtype)


def dq(codes, scale, zero_point=0, out=None):
    return qd.dequantize_per_tensor(
        codes, scale, zero_point, *limits(codes.dtype), codes.dtype, out_dtype=out
    )


def qdq(x, scale, zero_point=0, dtype=torch.int8, bounds=None):
    return dq(q(x, scale, zero_point, dtype, bounds), scale, zero_point, x.dtype)


def dq_channels(codes, scales, zero_points=None, axis=0, out=None):
    return qd.dequantize_per_channel(
        codes, scales, zero_points, axis, *limits(codes.dtype), codes.dtype, out_dtype=out
    )


def weight(*shape, axis=0, out=None):
    """A function that dequantizes a random INT8 weight."""
    codes = torch.randint(-127, 128, shape, dtype=torch.int8)
    scales = (torch.rand(shape[axis]) + 0.5) / 500
    return lambda: dq_channels(codes, scales, axis=axis, out=out)


def around_ties(scale, steps=300):
    """Each half step, and the fp32 values next to it. A tensor of scales gives a row for each."""
    halves = torch.arange(-steps, steps, dtype=torch.float64) / 2
    exact = (torch.as_tensor(scale, dtype=torch.float64)[..., None] * halves).float()
    return torch.cat(
        [exact, *(exact.nextafter(torch.tensor(toward)) for toward in (-torch.inf, torch.inf))], -1
    )


def assert_codes_match(model, args, exact, step):
    """For inputs on ties. Without exact rounding, those may fall one step of that size from eager's."""
    if exact:
        assert_identical(model, args, exact_rounding=True)
    else:
        assert_matches_eager(model, args, exact_rounding=False, step=step)


def pt2e(model, args, quantizer, dynamic_shapes=None, **convert):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    observed = prepare_pt2e(
        torch.export.export(model.eval(), args, dynamic_shapes=dynamic_shapes).module(), quantizer
    )
    observed(*args)
    return torch.export.export(convert_pt2e(observed, **convert), args, dynamic_shapes=dynamic_shapes)


def x86(**config):
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as library

    return library.X86InductorQuantizer().set_global(
        library.get_default_x86_inductor_quantization_config(**config)
    )
