"""Where a GPU is reported to compute otherwise than TensorRT documents, or not at all."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.kernels.layers import weight
from tests.models.comparing import assert_one_engine
from tests.support import build, layers
from trtparity._host.builder import capabilities, targets
from trtparity.reference import registry
from trtparity.reference.layers import pointwise
from trtparity.testing import assert_parity


@pytest.fixture
def as_reported(monkeypatch):
    """The evaluator divides integers in float32, and drops NaNs, as NVIDIA/TensorRT#4702 and #4773 say."""

    def floor_divide(a, b):
        quotient = (a.float() / b.float()).floor()
        return quotient if a.is_floating_point() else quotient.double().clamp(-(2.0**62), 2.0**62).long()

    for name, layer in {"FLOOR_DIV": floor_divide, "MAX": torch.fmax, "MIN": torch.fmin}.items():
        monkeypatch.setitem(pointwise.BINARY, name, layer)
    monkeypatch.setitem(
        pointwise.ACTIVATIONS, "CLIP", lambda x, low, high: x.nan_to_num(low).clamp(low, high)
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_division_is_exact_through_float32(as_reported, dtype):
    def model(a, b):
        return a % 32, a // b, a // -7, a.fmod(b), a >> 3, a.cumsum(0, dtype=torch.int32)

    most = torch.iinfo(dtype).max // 2
    a, b = torch.randint(-most, most, (2, 200), dtype=dtype)
    a[0], b[:100] = 18542495, torch.arange(-50, 50) * 2 + 1
    assert_one_engine(model, (a, b), exact=True)
    assert len(build(lambda a, b: a // b + a % 32, (a, b))[1].plan.kernels) == 1


def test_a_nan_passes_minima_maxima_and_clamps_in_one_kernel(as_reported):
    def model(a, b):
        return a.clamp(0, 1) + b.clamp(min=0), torch.maximum(a, b), torch.minimum(a, b), functional.relu6(a)

    a, b = torch.tensor([math.nan, 2, -1, math.inf]), torch.tensor([1, math.nan, 3, -math.inf])
    assert_one_engine(model, (a, b), exact=True)
    assert len(build(lambda a, b: torch.maximum(a, b).clamp(0, 1), (a, b))[1].plan.kernels) == 1


def test_a_clamp_behind_a_convolution_stays_in_its_kernel():
    def kernels(activation):
        model = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), activation, nn.Conv2d(16, 16, 1))
        return len(build(model.half().eval(), (torch.randn(1, 16, 8, 8).half(),))[1].plan.kernels)

    assert kernels(nn.ReLU6()) == kernels(nn.ReLU())


def test_fp16_matmuls_ask_for_fp32_sums_at_no_cost():
    model, x = (
        nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).half().eval(),
        torch.randn(2, 8, 64).half(),
    )
    ours, stock = (trtparity.check(model, (x,), stock=each) for each in (False, True))
    assert ours.ok
    assert (len(ours.kernels), ours.bytes_moved) == (len(stock.kernels), stock.bytes_moved)
    network = build(nn.Linear(64, 64).half(), (x,))[1].network
    products = (network.get_layer(at) for at in range(network.num_layers))
    assert [each.get_output(0).dtype.name for each in products if each.type.name == "MATRIX_MULTIPLY"] == [
        "FLOAT"
    ]


def test_layers_that_turing_cannot_run_stay_in_pytorch():
    volume, matrix = nn.Conv3d(2, 2, 1).half(), nn.Linear(4, 4)
    x = torch.randn(1, 2, 4, 4, 4).half()
    report = assert_parity(lambda x: matrix(volume(x).float()).sin(), (x,), gpu="7.5", allow_fallback=True)
    first, second = (node.reason for node in report.nodes if node.outcome == "refused")
    assert "no such 3-D convolution on compute capability 7.5" in first
    assert "no fp32 matmul on compute capability 7.5; use fp16" in second


def test_attention_by_matmuls_stays_in_fp16_on_turing():
    x = torch.randn(2, 4, 8).half()
    with targets.building_for("7.5"):
        partition = assert_one_engine(
            lambda x: functional.scaled_dot_product_attention(x, x, x), (x,), tolerance=4e-3
        )
        assert not capabilities.has("int8_weight_kernel")
    assert layers(partition)["MATRIX_MULTIPLY"] == 2


def test_no_matmul_reads_int8_weights_on_turing():
    stored = weight("int8")
    report = assert_parity(lambda x: functional.linear(x, stored()), (torch.randn(4, 128).half(),), gpu="7.5")
    assert [layer.reads for layer in report.layers] == [["float16", "float16"]]
    assert "no kernel for INT8 weights" in report.warnings[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_ranks_highest_wherever_the_top_k_layer_puts_it(monkeypatch, dtype):
    def model(x):
        sorts = (*x.sort(), *x.sort(stable=True, descending=True), *x.topk(2), *x.topk(2, largest=False))
        return *sorts, *x[0].sort(), *x.max(1), x.argmax(1), x.argmin(1), x[0].argmax()

    top_k = registry.FUNCTIONS["TOPK"]
    monkeypatch.setitem(
        registry.FUNCTIONS, "TOPK", lambda layer, x, *k: top_k(layer, x.where(x == x, 0.5), *k)
    )
    largest = torch.finfo(dtype).max
    x = torch.tensor([[1, largest, math.inf, math.nan, -math.inf, 0], [-largest, largest, 2, math.inf, 3, 1]])
    assert_one_engine(model, (x.to(dtype),), exact=True)
    assert_one_engine(lambda x: x.sort(), (x.to(dtype),), exact=True, dynamic_shapes=({1: Dim("n", max=9)},))
