"""torchao's configs with INT8 and FP8 activations, and the ops behind them."""

import pytest
import torch
from torch.export import Dim
from torchao.float8.inference import Float8MMConfig
from torchao.kernel import intmm
from torchao.prototype.awq import AWQConfig
from torchao.prototype.parq.quant.config_torchao import StretchedIntxWeightConfig
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.prototype.quantization.quant_api import Float8StaticActivationFloat8WeightConfig
from torchao.prototype.smoothquant import SmoothQuantConfig
from torchao.quantization import (
    Float8Tensor,
    Int8DynamicActivationInt8WeightConfig,
    Int8DynamicActivationIntxWeightConfig,
    Int8StaticActivationInt8WeightConfig,
    MappingType,
    PerGroup,
    PerRow,
    PerTensor,
    choose_qparams_affine,
    dequantize_affine,
    quantize_affine,
)
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

from tests.support import assert_identical
from tests.weights.models import Holding, linear, quantized, varied
from trtparity.testing import assert_parity

STEP = torch.full((1, 1, 1), 0.03)
LEADING = ({0: Dim("b", max=4), 1: Dim("s", max=8)},)
CONFIGS = {
    "dynamic": (Int8DynamicActivationInt8WeightConfig(), "INT8"),
    "dynamic_per_tensor": (Int8DynamicActivationInt8WeightConfig(granularity=PerTensor()), "INT8"),
    "dynamic_asymmetric": (
        Int8DynamicActivationInt8WeightConfig(act_mapping_type=MappingType.ASYMMETRIC),
        "INT8",
    ),
    "static": (Int8StaticActivationInt8WeightConfig(act_quant_scale=STEP, granularity=PerTensor()), "INT8"),
    "dynamic_intx8": (Int8DynamicActivationIntxWeightConfig(torch.int8, PerGroup(32)), "INT8"),
    "dynamic_int4": (Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)), "INT4"),
    "stretched": (StretchedIntxWeightConfig(PerGroup(32), b=2, quant_min=-2, quant_max=2), "INT4"),
    "static_fp8": (
        Float8StaticActivationFloat8WeightConfig(act_quant_scale=STEP, granularity=PerTensor()),
        "FP8",
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "sizes"), [(torch.float32, None), (torch.bfloat16, LEADING)], ids=["fp32", "bf16"]
)
@pytest.mark.parametrize(("config", "element"), CONFIGS.values(), ids=list(CONFIGS))
def test_config(config, element, dtype, sizes):
    model = quantized(linear(dtype=dtype), config)
    report = assert_parity(model, (varied(2, 3, 64, dtype=dtype),), dynamic_shapes=sizes)
    assert (report.engines, report.constants[element]) == (1, 64 * 32)


@pytest.mark.parametrize("has_vnni", [False, True])
def test_dynamic_int8_reaches_an_int8_kernel_whichever_cpu_exported_it(monkeypatch, has_vnni):
    monkeypatch.setattr(intmm, "_cpu_is_amx_tile_supported", lambda: False)
    monkeypatch.setattr(intmm, "_cpu_is_vnni_supported", lambda: has_vnni)
    report = assert_parity(quantized(linear(), CONFIGS["dynamic"][0]), (varied(20, 64),))
    assert [layer.quantization for layer in report.layers] == ["native"]


@pytest.mark.parametrize("granularity", [PerTensor(), PerRow()], ids=["tensor", "row"])
def test_dynamic_fp8(granularity):
    """The config asks for a GPU, but the tensor that it makes runs anywhere."""
    model, options = linear(dtype=torch.bfloat16), {"granularity": granularity, "mm_config": Float8MMConfig()}
    inputs = QuantizeTensorToFloat8Kwargs(**options)
    weight = Float8Tensor.from_hp(model[0].weight, act_quant_kwargs=inputs, **options)
    model[0].weight = torch.nn.Parameter(weight, requires_grad=False)
    report = assert_parity(model, (varied(2, 3, 64, dtype=torch.bfloat16),), dynamic_shapes=LEADING)
    assert [layer.quantization for layer in report.layers] == ["native"]


CALIBRATED = {
    "smoothquant": (
        SmoothQuantConfig,
        Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
        "prepare",
        "INT8",
    ),
    "awq": (
        AWQConfig,
        PrototypeInt4WeightOnlyConfig(group_size=32, set_inductor_config=False),
        "prepare",
        "INT4",
    ),
}


@pytest.mark.parametrize(
    ("method", "base", "first_step", "element"), CALIBRATED.values(), ids=list(CALIBRATED)
)
def test_calibrated_config(method, base, first_step, element):
    model, x = quantized(linear(1024, 16), method(base_config=base, step=first_step)), varied(4, 1024)
    model(x)
    quantized(model, method(base_config=base, step="convert"))
    assert assert_parity(model, (x,)).constants[element] == 1024 * 16


def test_integer_sums_beyond_fp32_are_exact():
    a, b = (torch.randint(120, 128, shape, dtype=torch.int8) for shape in [(4, 2000), (2000, 8)])
    assert_identical(Holding(lambda x, b: torch._int_mm(x, b), b=b), (a,))


AFFINE = {
    "per_token": ((1, 1, 32), MappingType.ASYMMETRIC, torch.int8, None),
    "per_tensor_unsigned": ((2, 4, 32), MappingType.ASYMMETRIC, torch.uint8, None),
    "groups_of_4_bits": ((1, 1, 8), MappingType.SYMMETRIC, torch.int8, (-8, 7)),
    "tiles": ((1, 2, 16), MappingType.SYMMETRIC_NO_CLIPPING_ERR, torch.int8, None),
    "sub_byte_type": ((1, 4, 1), MappingType.ASYMMETRIC, torch.uint4, None),
    "int16": ((1, 1, 32), MappingType.SYMMETRIC, torch.int16, None),
}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("block", "mapping", "target", "limits"), AFFINE.values(), ids=list(AFFINE))
def test_affine_ops(block, mapping, target, limits, dtype):
    def round_trip(x):
        scale, zero_point = choose_qparams_affine(x, mapping, block, target, *limits or ())
        codes = quantize_affine(x, block, scale, zero_point, target, *limits or ())
        return dequantize_affine(
            codes, block, scale, zero_point, target, *limits or (), output_dtype=dtype
        ), scale

    x = varied(2, 4, 32, dtype=dtype)
    x[0, 0] = 0
    assert_identical(round_trip, (x,), exact_rounding=True)


def test_fractional_zero_points_round_in_the_outputs_type():
    def weight(x, codes, scale, zero_point):
        return x @ dequantize_affine(codes, (1, 16), scale, zero_point, torch.int8, output_dtype=x.dtype).T

    codes = torch.randint(-128, 128, (8, 32), dtype=torch.int8)
    model = Holding(weight, codes=codes, scale=torch.rand(8, 2), zero_point=torch.randn(8, 2))
    assert_identical(model, (torch.eye(32).bfloat16(),))


def test_fp8_ops_that_export_keeps_whole():
    def round_trip(x):
        scale = torch.ops.torchao.choose_scale_float8(x, [1, 16], hp_value_lb=0.5)
        codes = torch.ops.torchao.quantize_affine_float8_non_decomposed(x, scale)
        return torch.ops.torchao.dequantize_affine_float8_non_decomposed(codes, scale, x.dtype)

    assert_identical(round_trip, (varied(4, 32, dtype=torch.bfloat16),))
