"""Quantized linear layers, and what the builder's plan says of them."""

import torch

import trtparity
from trtparity.testing import assert_parity

HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32
RANGES = {"int4": (-8, 8), "int8": (-128, 128), "fp8": (-15, 16)}


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def weight(format, outputs=48, inputs=128, *, groups=1, dtype=HALF, scale_dtype=None, zero_points=False):
    """A function that dequantizes a random weight."""
    codes = torch.randint(*RANGES[format], (outputs, inputs))
    codes = codes.to(torch.float8_e4m3fn if format == "fp8" else torch.int8)
    scale = ((torch.rand(outputs, groups) + 0.5) / 300).to(scale_dtype or dtype)
    zero_point = torch.randint(-3, 3, (outputs, groups)) if zero_points else None
    return lambda: trtparity.dequantize(codes, scale, zero_point, format=format, dtype=dtype)


def assert_reads(model, x, format, *, dtype=None, layers=1, **options):
    """Each layer's own kernel reads its weight narrow, and no other kernel reads it."""
    report = assert_parity(model, (x,), **options)
    assert [sorted(layer.reads) for layer in report.layers] == [
        sorted([name_of(dtype or x.dtype), format])
    ] * layers
    assert not report.warnings
    readers = [kernel for kernel in report.kernels if format in kernel.reads]
    # A generated kernel expands a weight, unless it is the matmul itself, as for a small one on one row.
    names = {layer.name for layer in report.layers}
    assert all(kernel.kind != "kgen" or names & set(kernel.nodes) for kernel in readers)
    return report


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "trtparity"]
