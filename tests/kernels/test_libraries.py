"""A decoder's weights reach their kernels, whichever library quantized them."""

import copy

import pytest
import torch
from torch.export import Dim

pytest.importorskip("modelopt")

from benchmarks.decoder import FORMATS, Decoder
from benchmarks.measure import compile_program
from benchmarks.models import export
from trtparity.testing import assert_parity

READS = {
    "torchao INT8": ["bfloat16", "int8"],
    "ModelOpt INT8": ["bfloat16", "int8"],
    "PT2E INT8": ["bfloat16", "int8"],
    "ModelOpt INT4, AWQ": ["bfloat16", "int4"],
    "torchao INT4, zero points": ["bfloat16", "int4"],
    "torchao dynamic INT8": ["int8", "int8"],
    "torchao NVFP4, both operands": ["fp4", "fp4"],
}


def tiny(name, tokens):
    model, x = Decoder(hidden=192, layers=1), torch.randn(1, tokens, 192).bfloat16()
    return FORMATS[name](copy.deepcopy(model), (x,)), x


@pytest.mark.sweep
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("name", READS)
def test_the_kernels_read_narrow_types(name, tokens):
    program, x = tiny(name, tokens)
    report = assert_parity(program, (x,))
    weighted = [layer for layer in report.layers if layer.module.endswith("_proj")]
    assert [layer.reads for layer in weighted] == [READS[name]] * 7
    assert not report.warnings


@pytest.mark.parametrize("tokens", [1, 8])
def test_modelopts_nvfp4_reaches_the_fp4_kernel(tokens):
    """ModelOpt runs it only on CUDA, so there is a plan here but no check."""
    program, x = tiny("ModelOpt NVFP4, both operands", tokens)
    kernels = compile_program(program, (x,), plugin=True).kernels
    assert [each.reads.count("fp4") for each in kernels if each.kind == "gemm"] == [2] * 7


@pytest.mark.weekly
def test_a_dynamic_length_plans_the_same_matmuls():
    from torchao.quantization import Int8WeightOnlyConfig

    from tests.weights.models import quantized

    model, x = (
        quantized(Decoder(hidden=192, layers=1), Int8WeightOnlyConfig()),
        torch.randn(1, 8, 192).bfloat16(),
    )
    static = assert_parity(export(model, (x,)), (x,))
    dynamic = assert_parity(model, (x,), dynamic_shapes=({1: Dim("length", max=16)},))
    assert [layer.reads for layer in dynamic.layers] == [layer.reads for layer in static.layers]
    assert dynamic.bytes_moved == pytest.approx(static.bytes_moved, rel=0.2)
