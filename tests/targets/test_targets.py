"""Engines for a GPU other than the one present."""

import pytest
import torch
from torchao.quantization import Float8WeightOnlyConfig

import trtparity
from tests.plugin.models import Positions
from tests.support import assert_identical, layers
from tests.weights.models import linear, quantized, reasons
from trtparity._host import releases
from trtparity._host.builder import capabilities, targets
from trtparity._host.loading import host
from trtparity.quant import FORMATS
from trtparity.testing import assert_parity, without_gpu

pytestmark = pytest.mark.skipif(not releases.is_rtx(), reason="standard TensorRT builds only for its own GPU")

ONE = torch.ones(1, 1)
X = torch.randn(4, 64).half()


def through(format):
    def model(x):
        codes = trtparity.quantize(x, ONE / 4, format=format)
        return trtparity.dequantize(codes, ONE / 4, format=format, dtype=x.dtype)

    return model


def fp8_weights():
    return quantized(linear(dtype=torch.float16), Float8WeightOnlyConfig())


@pytest.mark.parametrize(
    ("gpu", "types"),
    [
        ("7.5", set()),
        ("8.0", {"bf16", "int4"}),
        ("8.6", {"bf16", "int4"}),
        ("8.9", {"bf16", "int4", "fp8", "e8m0"}),
        ("12.0", {"bf16", "int4", "fp8", "e8m0", "fp4"}),
    ],
)
def test_capabilities_follow_the_target(gpu, types):
    before = targets.current()
    with without_gpu(gpu=gpu):
        assert set(filter(capabilities.has, ("bf16", "int4", "fp8", "e8m0", "fp4"))) == types
    assert targets.current() == before


@pytest.mark.parametrize(("gpu", "stored"), [("8.6", "HALF"), ("8.9", "FP8")])
def test_fp8_weights_are_widened_and_explained_where_there_is_no_fp8(gpu, stored):
    report = assert_parity(fp8_weights(), (X,), gpu=gpu, prefer="size")
    assert report.constants[stored] >= 64 * 32
    assert ("FP8 codes are stored as FP16" in reasons(report)) == (stored == "HALF")
    assert report.gpu == gpu
    assert f"compute capability {gpu}" in str(report)


@pytest.mark.parametrize("format", ["fp8", "fp6_e3m2", "fp4"])
def test_without_fp8_every_tie_rounds_as_in_eager(format):
    values = FORMATS[format].magnitudes()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), values[-1:] * 9])
    with without_gpu(gpu="8.6"):
        partition = assert_identical(through(format), (torch.stack([x, -x]) / 4,))
    assert not {"QUANTIZE", "DEQUANTIZE"} & layers(partition).keys()


def test_without_fp8_codes_still_enter_and_leave_the_engine():
    def model(x, codes):
        return trtparity.quantize(x + trtparity.dequantize(codes.T, ONE / 2), ONE, format="fp8")

    assert_parity(model, (torch.randn(4, 8), torch.randn(8, 4).to(torch.float8_e4m3fn)), gpu="8.6")


def test_a_bf16_model_for_turing_is_told_to_use_fp16():
    report = trtparity.check(linear(dtype=torch.bfloat16), (X.bfloat16(),), gpu="7.5", min_block_size=1)
    assert (report.ok, report.failures) == (False, [])
    assert "7.5 has no bf16; use fp16" in str(report)


def test_an_fp32_matmul_for_turing_is_not_shipped_in_silence():
    report = trtparity.check(linear(), (X.float(),), gpu="7.5", min_block_size=1)
    assert (report.ok, report.engines) == (False, 0)
    assert "use fp16" in " ".join(str(report).split())
    assert not assert_parity(linear(dtype=torch.float16), (X,), gpu="7.5").warnings


@pytest.mark.parametrize("gpu", ["9.0", "8.7", "86", "rtx3090", "", (8, 6)], ids=str)
def test_an_unknown_target_lists_the_known_ones(gpu):
    with pytest.raises(ValueError, match=r"7\.5, 8\.0, 8\.6, 8\.9, 12\.0"):
        trtparity.check(Positions(), (X,), gpu=gpu)
    with pytest.raises(ValueError, match="no target"), without_gpu(gpu=gpu):
        pass


def test_the_setting_of_2_15_is_a_target_too():
    if not hasattr(host().dynamo.CompilationSettings, "target_compute_capabilities"):
        pytest.skip("this Torch-TensorRT has no target_compute_capabilities")
    report = assert_parity(fp8_weights(), (X,), target_compute_capabilities=[(8, 6), (12, 0)])
    assert (report.gpu, "FP8" in report.constants) == ("8.6, 12.0", False)
    with trtparity.enabled(), without_gpu() as partitions:
        program = torch.export.export(fp8_weights(), (X,))
        host().dynamo.compile(program, arg_inputs=[X], min_block_size=1, target_compute_capabilities=[(8, 6)])
    assert "DEQUANTIZE" not in layers(partitions[0])
    with pytest.raises(ValueError, match="pass only one"):
        trtparity.check(Positions(), (X,), gpu="8.9", target_compute_capabilities=[(8, 6)])


@pytest.fixture
def present(monkeypatch):
    """Says that there is a GPU. TensorRT itself still finds none, so it cannot run an engine."""
    if torch.cuda.is_available():
        pytest.skip("a real GPU is present")
    return lambda capability: monkeypatch.setattr(targets, "device_capability", lambda index: capability)


def test_the_default_target_is_the_device(present):
    present((8, 6))
    report = assert_parity(fp8_weights(), (X,))
    assert (report.gpu, "FP8" in report.constants) == ("8.6", False)


@pytest.mark.parametrize(
    ("capability", "gpu", "note"),
    [
        ((8, 9), "8.6", "built for compute capability 8.6, and this GPU has 8.9"),
        ((9, 0), None, "cannot run on"),
    ],
)
def test_the_evaluator_steps_in_and_says_so(present, capability, gpu, note):
    present(capability)
    report = assert_parity(Positions(), (X,), gpu=gpu)
    assert report.runner == "reference"
    assert note in " ".join(str(report).split())
