"""Quantization-aware training: the `fake_quantize` ops, their modules, and `prepare`."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import trtparity
from tests.beside_eager import assert_matches_eager
from tests.quantize.sources import FLOATS, around_ties, qd
from tests.support import assert_identical, outcomes

aten = torch.ops.aten


@st.composite
def ranges(draw):
    bits, signed = draw(st.sampled_from([1, 2, 3, 4, 6, 7, 8, 9, 12, 16])), draw(st.booleans())
    low = -(2 ** (bits - 1)) * signed
    return low, low + 2**bits - 1, draw(st.integers(low, low + 2**bits - 1))


@given(st.floats(1e-3, 9), ranges(), st.sampled_from(FLOATS))
def test_per_tensor_forms(scale, grid, dtype):
    low, high, zero_point = grid
    scales, zero_points, on = (
        torch.tensor([scale]),
        torch.tensor([zero_point], dtype=torch.int32),
        torch.tensor([1]),
    )

    def model(x):
        return (
            torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high),
            torch.fake_quantize_per_tensor_affine(x, scales, zero_points, low, high),
            aten.fake_quantize_per_tensor_affine_cachemask(x, scale, zero_point, low, high),
            aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
                x, scales, zero_points, on, low, high
            ),
            aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
                x, scales, zero_points, on * 0, low, high
            ),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales, zero_points + 0.3, low, high, 1.0),
        )

    assert_identical(model, (around_ties(scale).to(dtype),), exact_rounding=True)


@given(ranges(), st.integers(0, 1), st.sampled_from(FLOATS))
def test_per_channel_forms(grid, axis, dtype):
    low, high, zero_point = grid
    scales = torch.rand(3) + 0.01
    zero_points = torch.tensor([zero_point, low, high], dtype=torch.int32)

    def model(x):
        return (
            torch.fake_quantize_per_channel_affine(x, scales, zero_points, axis, low, high),
            torch.fake_quantize_per_channel_affine(x, scales, zero_points.float(), axis, low, high),
            torch.fake_quantize_per_channel_affine(x, scales, zero_points * 0.7, axis, low, high),
            aten.fake_quantize_per_channel_affine_cachemask(x, scales, zero_points, axis, low, high),
            torch._fake_quantize_learnable_per_channel_affine(
                x, scales, zero_points + 0.6, axis, low, high, 1.0
            ),
            qd.fake_quant_per_channel(x.float(), scales, zero_points, axis, low, high),
        )

    assert_identical(
        model, (around_ties(scales).movedim(0, axis).contiguous().to(dtype),), exact_rounding=True
    )


@pytest.mark.parametrize(
    ("low", "high", "zero_point"), [(-128, 127, 0), (0, 255, 128), (0, 255, 31), (-8, 7, 0), (0, 3, 1)]
)
def test_a_constant_weight_reaches_the_engine_as_int8(low, high, zero_point):
    floats, scales = torch.randn(8, 16), torch.rand(8) / 20 + 0.01
    zero_points = torch.full((8,), zero_point, dtype=torch.int32)

    def model(x):
        return x @ torch.fake_quantize_per_channel_affine(floats, scales, zero_points, 0, low, high)

    assert assert_matches_eager(model, (torch.eye(8),)).constants["INT8"] == floats.numel()
    assert_identical(model, (torch.eye(8),))


def qat_model(version):
    model = torch.nn.Sequential(
        ao.QuantStub(),
        *(torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.BatchNorm2d(8), torch.nn.ReLU()),
        *(torch.nn.Flatten(), torch.nn.Linear(8 * 36, 4), ao.DeQuantStub()),
    ).train()
    ao.fuse_modules_qat(model, ["1", "2", "3"], inplace=True)
    model.qconfig = ao.get_default_qat_qconfig("x86", version)
    ao.prepare_qat(model, inplace=True)
    model(torch.randn(4, 3, 6, 6))
    return model.eval()


def state_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_unchanged(model, state):
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)


@pytest.mark.convolution
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_prepare_freezes_a_copy(version):
    model, x = qat_model(version), torch.randn(2, 3, 6, 6) * 3
    before = state_of(model)
    prepared = trtparity.prepare(model)
    assert torch.equal(prepared(x), copy.deepcopy(model).apply(ao.disable_observer)(x))
    assert_unchanged(model, before)
    report = assert_matches_eager(prepared, (x,), min_block_size=5)
    assert report.engines == 1
    assert report.constants["INT8"] == 8 * 3 * 9 + 4 * 8 * 36


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["module", "function"]
)
def test_a_live_observer_is_refused_and_never_moved(version, wrap):
    model = qat_model(version)
    before = state_of(model)
    report = trtparity.check(wrap(model), (torch.randn(2, 3, 6, 6) * 9,), min_block_size=1)
    assert "trtparity.prepare(model)" in " ".join(str(report).split())
    assert_unchanged(model, before)
    assert not report.differences
    observers = outcomes(report, "fused_moving_avg")
    assert observers == {"refused"} or (report.failures and not observers)  # most forms do not even export


def test_a_fused_module_with_its_observer_off_converts():
    model = qat_model(1).apply(ao.disable_observer)
    assert assert_matches_eager(model, (torch.randn(2, 3, 6, 6),)).constants["INT8"] == 8 * 3 * 9 + 4 * 8 * 36


def learnable(qscheme):
    per_channel = qscheme == torch.per_channel_affine
    observer = ao.MovingAveragePerChannelMinMaxObserver if per_channel else ao.MovingAverageMinMaxObserver
    return _LearnableFakeQuantize(observer, 0, 255, channel_len=4 if per_channel else -1, qscheme=qscheme)


def from_torchao(name, **options):
    module = pytest.importorskip("torchao.quantization.pt2e")
    return getattr(module, name)(
        observer=module.MovingAverageMinMaxObserver, quant_min=0, quant_max=255, **options
    )


MODULES = {
    "fixed": ao.default_fixed_qparams_range_0to1_fake_quant,
    "histogram": ao.default_histogram_fake_quant,
    "float_zero_point": ao.default_embedding_fake_quant,
    "switched_off": lambda: ao.default_fake_quant().apply(ao.disable_fake_quant),
    "learnable": lambda: learnable(torch.per_tensor_affine),
    "learnable_per_channel": lambda: learnable(torch.per_channel_affine),
    "torchao": lambda: from_torchao("FakeQuantize", dtype=torch.uint8),
    "torchao_fused": lambda: from_torchao("FusedMovingAvgObsFakeQuantize", dtype=torch.uint8),
}


@pytest.mark.parametrize("make", MODULES.values(), ids=list(MODULES))
def test_prepare_knows_each_module(make):
    module, x = make(), torch.randn(4, 32) * 2
    module(torch.randn(4, 32))
    prepared = torch.nn.Sequential(trtparity.prepare(module), torch.nn.ReLU())
    module.enable_param_learning() if isinstance(
        module, _LearnableFakeQuantize
    ) else module.disable_observer()
    assert torch.equal(prepared[0](x), module(x))
    assert_identical(prepared, (x,), exact_rounding=True)


def test_prepare_names_what_it_cannot_do():
    with pytest.raises(ValueError, match="seen no data"):
        trtparity.prepare(ao.default_per_channel_weight_fake_quant())
    with pytest.raises(TypeError, match="before exporting"):
        trtparity.prepare(lambda x: x)
