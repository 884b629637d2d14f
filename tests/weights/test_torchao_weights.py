"""torchao's weight-only configs, from a plain `torch.export`."""

import pytest
import torch
from torch.export import Dim
from torchao.prototype._nf4tensor_api import NF4WeightOnlyConfig
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.quantization.codebook.codebook_quantized_tensor import CodebookWeightOnlyConfig
from torchao.prototype.quantization.gguf import GGUFWeightOnlyConfig
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import (
    Float8Tensor,
    Float8WeightOnlyConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerAxis,
    PerBlock,
    PerGroup,
    PerTensor,
)

import trtparity
from tests.support import build
from tests.weights.models import FP4, FP8, Holding, assert_same_weight, linear, quantized, reasons, varied
from trtparity.testing import assert_parity, assuming

ASYMMETRIC = {"mapping_type": MappingType.ASYMMETRIC}
CONFIGS = {
    "int8": (Int8WeightOnlyConfig(), "INT8"),
    "int8_per_tensor": (Int8WeightOnlyConfig(granularity=PerTensor()), "INT8"),
    "int8_groups": (Int8WeightOnlyConfig(granularity=PerGroup(32)), "INT8"),
    "fp8": (Float8WeightOnlyConfig(), "FP8"),
    "intx8_groups_are_not_int4": (IntxWeightOnlyConfig(torch.int8, PerGroup(16)), "INT8"),
    "intx8_zero_points": (IntxWeightOnlyConfig(torch.int8, PerAxis(0), **ASYMMETRIC), "INT8"),
    "intx5": (IntxWeightOnlyConfig(torch.int5, PerGroup(32), **ASYMMETRIC), "INT8"),
    "intx4": (IntxWeightOnlyConfig(torch.int4, PerGroup(32)), "INT4"),
    "intx4_per_axis": (IntxWeightOnlyConfig(torch.int4, PerAxis(0)), "INT4"),
    "intx4_zero_points": (IntxWeightOnlyConfig(torch.int4, PerGroup(16), **ASYMMETRIC), "INT4"),
    "intx4_fp16_scales": (IntxWeightOnlyConfig(torch.int4, PerGroup(32), scale_dtype=torch.float16), "INT4"),
    "intx2_zero_points": (IntxWeightOnlyConfig(torch.int2, PerGroup(32), **ASYMMETRIC), "INT4"),
    "nvfp4": (NVFP4WeightOnlyConfig(), "FP4"),
    "nvfp4_one_level": (NVFP4WeightOnlyConfig(use_dynamic_per_tensor_scale=False), "FP4"),
}
CASES = [
    pytest.param(config, element, dtype, id=f"{name}-{dtype}")
    for name, (config, element) in CONFIGS.items()
    for dtype in (torch.float32, torch.bfloat16, torch.float16)
    if dtype != torch.float16 or name in ("int8", "fp8", "intx4", "intx4_zero_points")
]


@pytest.mark.sweep
@pytest.mark.parametrize(("config", "element", "dtype"), CASES)
def test_the_weight_keeps_its_type_and_values(config, element, dtype):
    model = quantized(linear(dtype=dtype, bias=False), config)
    report = assert_parity(model, (torch.eye(64, dtype=dtype),))
    if getattr(config, "mapping_type", None) is MappingType.ASYMMETRIC:  # a second matmul takes them out
        assert assert_parity(model, (torch.eye(64, dtype=dtype),), exact_rounding=True).runs[0].error == 0
    else:
        assert report.runs[0].error == 0
    assert report.engines == 1
    assert report.constants[element] == 64 * 32
    assert all(count < 64 * 32 for name, count in report.constants.items() if name != element)


@pytest.mark.parametrize("name", ["int8", "fp8", "intx4", "nvfp4"])
def test_any_rank_and_dynamic_leading_sizes(name):
    model = quantized(linear(dtype=torch.bfloat16), CONFIGS[name][0])
    x = torch.randn(2, 3, 1, 64, dtype=torch.bfloat16)
    report = assert_parity(model, (x,), dynamic_shapes=({0: Dim("b", max=4), 1: Dim("s", max=8)},))
    assert len(report.runs) > 1


@pytest.mark.parametrize("name", ["int8", "int8_groups", "fp8", "intx4", "intx4_zero_points"])
def test_embedding(name):
    config, element = CONFIGS[name]
    model = quantized(
        torch.nn.Sequential(torch.nn.Embedding(50, 64)), config, filter_fn=lambda m, fqn: fqn == "0"
    )
    report = assert_parity(model, (torch.tensor([[3, 49, 0]]),))
    assert report.runs[0].error == 0
    assert report.constants[element] == 50 * 64


def test_convolution():
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 8, 3))
    quantized(model, IntxWeightOnlyConfig(torch.int4, PerGroup(16)), filter_fn=lambda m, fqn: fqn == "0")
    report = assert_parity(model, (torch.randn(1, 32, 5, 5),))
    assert report.constants["INT8"] == 32 * 8 * 9
    assert "INT4 codes are stored as INT8" in reasons(report)


def decoding(weight):
    """A layer that calls `dequantize` itself, as torchao has no weight-only config for these."""
    model = Holding(lambda x: x @ model.weight.dequantize().transpose(-1, -2))
    model.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model


TENSORS = {
    "mxfp4": (lambda w: MXTensor.to_mx(w, FP4), {"FP4": 2048, "E8M0": 64}),
    "mxfp8": (lambda w: MXTensor.to_mx(w, FP8, is_swizzled_scales=True), {"FP8": 2048, "E8M0": 64}),
    "mxfp6": (lambda w: MXTensor.to_mx(w, "fp6_e3m2"), {"FP8": 2048, "E8M0": 64}),
    "mxfp4_blocks_of_16": (lambda w: MXTensor.to_mx(w, FP4, 16), {"FP4": 2048}),
    "mxfp8_e5m2": (lambda w: MXTensor.to_mx(w, torch.float8_e5m2), {"HALF": 2048}),
    "nvfp4": (
        lambda w: NVFP4Tensor.to_nvfp4(w, per_tensor_scale=torch.tensor(0.003)),
        {"FP4": 2048, "FP8": 128},
    ),
    "fp8_tiles": (lambda w: Float8Tensor.from_hp(w, granularity=PerBlock((16, 32))), {"FP8": 2048}),
    "fp8_groups": (lambda w: Float8Tensor.from_hp(w, granularity=PerGroup(32)), {"FP8": 2048}),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("make", "constants"), TENSORS.values(), ids=list(TENSORS))
def test_tensors_that_the_model_decodes_itself(make, constants):
    report = assert_parity(decoding(make(varied(32, 64, dtype=torch.bfloat16))), (torch.eye(64).bfloat16(),))
    assert report.runs[0].error == 0
    assert constants.items() <= report.constants.items()


def test_a_stack_of_experts():
    outer = torch.tensor([0.003, 0.01]).reshape(2, 1, 1)
    model = decoding(NVFP4Tensor.to_nvfp4(varied(2, 32, 64), per_tensor_scale=outer))
    report = assert_parity(model, (torch.eye(64).expand(2, 64, 64),))
    assert (report.runs[0].error, report.constants["FP4"]) == (0, 2 * 32 * 64)


def test_a_block_of_zeros_keeps_the_typed_layer():
    weight = varied(32, 64)
    weight[3] = 0
    report = assert_parity(decoding(MXTensor.to_mx(weight, FP4)), (torch.eye(64),))
    assert (report.runs[0].error, report.constants["E8M0"]) == (0, 64)


def test_nf4_is_looked_up_in_the_engine():
    model = quantized(linear(256, 64, torch.bfloat16, bias=False), NF4WeightOnlyConfig())
    report = assert_parity(model, (torch.eye(256).bfloat16(),))
    assert (report.runs[0].error, report.constants["INT4"]) == (0, 256 * 64)
    assert report.constants["BF16"] < 256 * 64 / 16


@pytest.mark.parametrize(("codes", "block"), [(torch.uint8, (1, 1)), (torch.uint4, (2, 4))])
def test_a_codebook_is_looked_up_in_the_engine_after_prepare(codes, block):
    model = quantized(linear(bias=False), CodebookWeightOnlyConfig(codes, block, scale_block_size=32))
    identity, prepared = torch.eye(64), trtparity.prepare(model)
    assert "trtparity.prepare(model)" in str(trtparity.check(model, (identity,)))
    assert torch.equal(prepared(identity), model(identity))
    report = assert_parity(prepared, (identity,))
    assert (report.runs[0].error, report.constants["FLOAT"] < 64 * 32 / 4) == (0, True)


def test_int4_packed_for_the_cpu():
    model = quantized(linear(1024, 16, torch.bfloat16), PrototypeInt4WeightOnlyConfig(group_size=32))
    assert assert_parity(model, (torch.randn(3, 1024).bfloat16(),)).constants["INT4"] == 1024 * 16


def test_gguf_has_no_codes_to_keep():
    assert_same_weight(quantized(linear(256, bias=False), GGUFWeightOnlyConfig()), 256)


WIDER = {
    "int4": ("intx4", {"int4": False}, "INT8", "INT4 codes are stored as INT8"),
    "fp4": ("nvfp4", {"fp4": False}, "FP8", "FP4 codes are stored as FP8"),
    "fp8": ("fp8", {"fp8": False}, "HALF", "FP8 codes are stored as FP16"),
    "fp4_and_fp8": ("nvfp4", {"fp4": False, "fp8": False}, "HALF", "FP4 codes are stored as FP16"),
    "int8_blocks": ("int8_groups", {"int8_blocks": False}, "INT8", "no layer for INT8 in blocks"),
    "block_size": ("intx4", {"any_block_size": False}, "INT4", "no layer for INT4 in blocks of 32"),
}


@pytest.mark.parametrize(("name", "lacking", "element", "note"), WIDER.values(), ids=list(WIDER))
def test_a_missing_type_gives_way_to_a_wider_one(name, lacking, element, note):
    with assuming(**lacking):
        report = assert_parity(quantized(linear(bias=False), CONFIGS[name][0]), (torch.eye(64),))
    assert report.runs[0].error == 0
    assert report.constants[element] >= 64 * 32
    assert note in reasons(report)


def test_scales_are_floats_without_e8m0():
    with assuming(e8m0=False):
        report = assert_parity(decoding(MXTensor.to_mx(varied(32, 64), FP4)), (torch.eye(64),))
    assert (report.runs[0].error, report.constants["FP4"], "E8M0" in report.constants) == (0, 2048, False)
    assert "E8M0 scales are stored as FP32" in reasons(report)


@pytest.mark.parametrize(("name", "bits"), [("int8", 8), ("fp8", 8), ("intx4", 4), ("nvfp4", 4)])
def test_the_built_engine_is_narrow(name, bits):
    """A network may hold narrow constants that the builder then stores as floats."""
    model = quantized(linear(1024, 2048, torch.bfloat16), CONFIGS[name][0])
    _, partition = build(model, (torch.randn(2, 1024).bfloat16(),))
    assert partition.engine_bytes < 1024 * 2048 * (bits + 3) / 8


def test_the_nan_codes_of_a_zero_fp8_row_stay_nan():
    model = linear(bias=False)
    model[0].weight[1] = 0
    assert_same_weight(quantized(model, Float8WeightOnlyConfig()))
