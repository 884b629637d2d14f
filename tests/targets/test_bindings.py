"""uint8 and FP8 at an engine's edge, which Torch-TensorRT's C++ runtime does not bind."""

import pytest
import torch

import trtparity
from tests.support import assert_identical
from trtparity._host.call import bindings
from trtparity.testing import assert_parity

FP8, ONE = torch.float8_e4m3fn, torch.ones(1, 1)
BYTES = torch.arange(256, dtype=torch.uint8).view(16, 16)
EVERY_FP8 = BYTES.view(FP8)


@pytest.fixture(params=[True, False], ids=["C++ runtime", "Python runtime"])
def cpp(request, monkeypatch):
    if request.param is False and torch.cuda.is_available():
        pytest.skip("on a GPU, the installed runtime decides")
    monkeypatch.setattr(bindings, "_has_cpp_runtime", lambda settings: request.param)
    return request.param


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (lambda x: x / 256, BYTES),
        (lambda x: x.cumsum(1, dtype=torch.uint8), BYTES),
        (lambda x: trtparity.dequantize(x, ONE, format="int4"), BYTES),
        (lambda x: (x.relu(), trtparity.quantize(x, ONE, format="uint8").T), torch.randn(4, 4) * 99),
        (lambda x: trtparity.dequantize(x, ONE / 2), EVERY_FP8),
        (lambda x: trtparity.quantize(x, ONE, format="fp8"), EVERY_FP8.float().nan_to_num()),
    ],
    ids=["image", "uint8 scan", "packed codes", "uint8 codes", "FP8 input", "FP8 output"],
)
def test_the_runtime_can_bind_every_tensor(model, x, cpp):
    network = assert_identical(model, (x,)).network
    edges = [network.get_input(0), *map(network.get_output, range(network.num_outputs))]
    assert {each.dtype.name for each in edges}.isdisjoint({"UINT8", "FP8"}) == cpp


@pytest.mark.parametrize("cpp", [True], indirect=True)
@pytest.mark.parametrize(("format", "fast"), [("uint8", True), ("fp8", False)])
def test_codes_cross_between_an_engine_and_pytorch(format, fast, cpp):
    def model(x):
        return trtparity.dequantize(trtparity.quantize(x.abs(), ONE / 8, format=format), ONE / 8).sin()

    for op in ("quantize", "dequantize"):
        settings = {"torch_executed_ops": {f"torch.ops.trtparity.{op}.default"}, "use_fast_partitioner": fast}
        shapes = ({0: torch.export.Dim("rows", max=5)},)
        report = assert_parity(
            model, (torch.randn(4, 4),), allow_fallback=True, dynamic_shapes=shapes, **settings
        )
        assert report.engines == 2
