"""torchao's MX and NVFP4 activations, through `prepare`."""

import io

import pytest
import torch
from torch.export import Dim
from torchao.prototype.mx_formats import NVFP4DynamicActivationNVFP4WeightConfig, ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import trtparity
from tests.support import build, layers
from tests.weights.models import FP4, FP8, assert_same, linear, mx, quantized, reasons, run, varied
from trtparity.testing import assert_parity, assuming

BF16 = torch.bfloat16
MODES = list(ScaleCalculationMode)
ELEMENTS = {
    "fp8": FP8,
    "fp4": FP4,
    "fp8_e5m2": torch.float8_e5m2,
    "fp6_e2m3": "fp6_e2m3",
    "fp6_e3m2": "fp6_e3m2",
}


def mx_layer(weight, element, mode=ScaleCalculationMode.RCEIL):
    model = linear(weight.shape[1], weight.shape[0], weight.dtype, bias=False)
    inputs = QuantizeTensorToMXKwargs(element, scaling_mode=mode)
    model[0].weight = torch.nn.Parameter(MXTensor.to_mx(weight, element, act_quant_kwargs=inputs), False)
    return model


def every_step():
    """Blocks whose largest values lie at and beside each rule's steps, through fp32's range."""
    steps = torch.tensor([1.0, 1.5, 1.75, 1.875, 1.9375, 1.96875])[:, None] * torch.arange(-126.0, 128).exp2()
    nudged = steps.view(torch.int32).flatten()[:, None] + torch.tensor(
        [-1, 0, 1, 2, 9, 40], dtype=torch.int32
    )
    special = torch.tensor([0.0, 1e-40, torch.inf, torch.nan])
    largest = torch.cat([nudged.view(torch.float32).flatten(), special])
    x = (torch.rand(len(largest), 32) * 2 - 1) * largest.nan_to_num(1, 1)[:, None]
    x[:, 5] = -largest
    return x


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
@pytest.mark.parametrize("format", ELEMENTS)
def test_each_rule_gives_torchaos_values(format, mode):
    def rounded(x):
        return torch.ops.trtparity.round_to_blocks(x, None, format, 32, f"torchao_{mode.name.lower()}")

    x = every_step()
    wanted = MXTensor.to_mx(x, ELEMENTS[format], 32, mode).dequantize()
    assert_same(rounded(x), wanted)
    if format in ("fp8", "fp4") or mode == ScaleCalculationMode.EVEN:
        assert_same(run(rounded, x)[0], wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.name)
@pytest.mark.parametrize("element", [FP8, FP4], ids=["mxfp8", "mxfp4"])
def test_the_typed_layer_runs_only_tensorrts_own_rule(element, mode):
    model = quantized(linear(160, 144, BF16), mx(element, scaling_mode=mode))
    x = varied(2, 3, 160, dtype=BF16)
    prepared = trtparity.prepare(model)
    assert_same(prepared(x), model(x))
    report = assert_parity(prepared, (x,), dynamic_shapes=({0: Dim("b", max=4), 1: Dim("s", max=8)},))
    assert report.constants["FP8" if element == FP8 else "FP4"] == 160 * 144
    assert report.constants["E8M0"] == 5 * 144
    is_native = any(node.op == "trtparity.round_to_blocks.default" for node in report.nodes)
    assert is_native == (mode == ScaleCalculationMode.RCEIL)
    assert is_native != ("scale rule" in reasons(report))


@pytest.mark.parametrize("element", [FP8, FP4], ids=["mxfp8", "mxfp4"])
def test_the_typed_layer_gives_torchaos_values(element):
    x = every_step().to(BF16)
    largest = x.abs().amax(1)  # an infinity would spoil its row in the matmul
    x = x[(largest > 2.0**-118) & (largest < 2.0**127) | (largest == 0)]
    model, x = mx_layer(torch.eye(64, dtype=BF16), element), x.repeat(1, 2)
    got, partition = run(trtparity.prepare(model), x)
    assert layers(partition)["DYNAMIC_QUANTIZE"] == 1
    # Not the model's own result: some CPUs flush subnormals in a bf16 matmul.
    assert_same(got, MXTensor.to_mx(x, element, 32, ScaleCalculationMode.RCEIL).dequantize())


@pytest.mark.parametrize(("lacking", "exact"), [({"dynamic_mxfp8": False}, False), ({}, True)])
def test_without_the_typed_layer(lacking, exact):
    model, x = mx_layer(torch.eye(32, dtype=BF16), FP8), varied(2, 1, 3, 32, dtype=BF16)
    with assuming(**lacking):
        got, partition = run(trtparity.prepare(model), x, exact_rounding=exact)
    assert not layers(partition)["DYNAMIC_QUANTIZE"]
    assert_same(got, model(x))


@pytest.mark.parametrize("format", ["fp8_e5m2", "fp6_e2m3"])
def test_formats_that_tensorrt_lacks(format):
    model, x = mx_layer(varied(16, 64), ELEMENTS[format]), varied(3, 64)
    assert_same(trtparity.prepare(model)(x), model(x))
    assert f"{format.upper()} codes are stored as" in reasons(assert_parity(trtparity.prepare(model), (x,)))


@pytest.mark.parametrize("measured", [False, True])
def test_nvfp4_activations(measured):
    """torchao multiplies these only on a GPU, so both operands are dequantized with its own code."""
    model, x = linear(bias=False), varied(5, 64)
    quantized(model, NVFP4DynamicActivationNVFP4WeightConfig(step="prepare"))(x * 0.7)
    weight = quantized(model, NVFP4DynamicActivationNVFP4WeightConfig(step="convert"))[0].weight
    weight.act_quant_kwargs.use_dynamic_per_tensor_scale = measured
    x[0, :16] *= 1e-5
    outer = per_tensor_amax_to_scale(x.abs().max()) if measured else weight.act_per_tensor_scale
    wanted = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=outer).dequantize() @ weight.dequantize().T
    assert_same(trtparity.prepare(model)(x), wanted)
    assert assert_parity(trtparity.prepare(model), (x,)).constants["FP4"] == 64 * 32


@pytest.mark.parametrize("element", [FP8, FP4], ids=["mxfp8", "mxfp4"])
def test_the_report_asks_for_prepare(element):
    model = quantized(linear(dtype=BF16), mx(element))
    report = trtparity.check(model, (varied(2, 64, dtype=BF16),))
    assert "trtparity.prepare(model)" in str(report)
    assert not report.failures
    assert not report.differences


def test_prepare_leaves_the_model_alone_and_its_copy_can_be_saved():
    model, x = quantized(linear(dtype=BF16), mx(FP8)), varied(2, 64, dtype=BF16)
    prepared, file = trtparity.prepare(model), io.BytesIO()
    assert isinstance(model[0].weight, MXTensor)
    assert_same(prepared[0].weight, model[0].weight.dequantize())
    assert "in_features=64" in repr(prepared)
    torch.export.save(torch.export.export(prepared, (x,)), file)
    module, _ = build(torch.export.load(io.BytesIO(file.getvalue())), (x,))
    torch.testing.assert_close(module(x), model(x))


def test_a_layer_with_its_own_forward_is_named():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(ValueError, match=r"Doubled.*filter_fn"):
        trtparity.prepare(quantized(torch.nn.Sequential(Doubled(64, 32, dtype=BF16)), mx(FP8)))
