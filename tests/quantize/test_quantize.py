"""PT2E's quantize ops: the codes themselves."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trtparity
from tests.beside_eager import assert_calls_match, assert_close, assert_matches_eager, checked_module
from tests.quantize.sources import FLOATS, around_ties, assert_codes_match, dq, limits, q, qd, qdq
from tests.support import assert_identical, build, layers, outcomes
from trtparity.checking.running.compiled import Compiled

SCALES = st.floats(1e-4, 50).map(float) | st.sampled_from([0.25, 1.0, 0.1, 1 / 3])
CODES = st.sampled_from([torch.int8, torch.uint8])


@st.composite
def grids(draw):
    dtype = draw(CODES)
    low, high = limits(dtype)
    bounds = draw(
        st.sampled_from([(low, high), (low + 1, high), (low // 2, high // 2), (low // 16, high // 16)])
    )
    return dtype, bounds, draw(st.sampled_from([0, (bounds[0] + bounds[1] + 1) // 2]) | st.integers(*bounds))


@pytest.mark.parametrize(
    ("x", "scale", "zero_point", "dtype", "codes"),
    [
        pytest.param(
            torch.tensor([0.5, 1.5, 2.5, -0.5]), 1.0, 0, torch.int8, [0, 2, 2, 0], id="ties_to_even"
        ),
        pytest.param(
            torch.tensor([1.056, 1.439, 1.641, 1.923]).half(), 1.0, 0, torch.int8, [1, 1, 2, 2], id="fp16"
        ),
        pytest.param(torch.tensor([-6.0, 0, 1]), 0.5, 10, torch.uint8, [0, 10, 12], id="zero_point"),
        pytest.param(
            torch.tensor([0.26, 0.4, 1.3]), 1.0, 0, torch.float8_e4m3fn, [0, 0, 1], id="fp8_is_whole"
        ),
        pytest.param(
            torch.tensor([torch.inf, -torch.inf, 1e30]), 0.5, 0, torch.int8, [127, -128, 127], id="saturates"
        ),
    ],
)
def test_reported_codes(x, scale, zero_point, dtype, codes):
    assert q(x, scale, zero_point, dtype).tolist() == codes
    assert_identical(lambda t: q(t, scale, zero_point, dtype), (x,))


def test_pt2e_pair_is_one_engine_of_typed_layers():
    x = torch.tensor([0.26, -1, 40])
    assert qdq(x, 0.25).tolist() == [0.25, -1, 31.75]
    found = layers(assert_identical(lambda t: qdq(t, 0.25), (x,)))
    assert found == {"CONSTANT": 2, "QUANTIZE": 1, "DEQUANTIZE": 1}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("scale", "exact"), [(1.0, False), (0.25, False), (0.1, True), (517.3, True)])
def test_every_finite_half_value(dtype, scale, exact):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[x.isfinite()]
    assert len(x) == (63_488 if dtype == torch.float16 else 65_280)
    assert "QUANTIZE" in layers(
        assert_identical(lambda t: (q(t, scale), qdq(t, scale)), (x,), exact_rounding=exact)
    )


def test_every_finite_fp16_value_differs_only_at_ties():
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    x = x[x.isfinite()]
    module, _ = build(lambda t: q(t, 0.1), (x,))
    apart = (module(x).int() - q(x, 0.1).int()).abs()
    steps = x.double()[apart > 0] / 0.1
    assert apart.max() <= 1
    assert torch.allclose(steps, steps.floor() + 0.5, rtol=3e-7, atol=0)


@given(SCALES, grids(), st.sampled_from(FLOATS), st.booleans())
def test_per_tensor(scale, grid, dtype, exact):
    codes, bounds, zero_point = grid

    def model(x):
        return q(x, scale, zero_point, codes, bounds), qdq(x, scale, zero_point, codes, bounds)

    assert_codes_match(model, (around_ties(scale).to(dtype),), exact, step=scale)


@given(
    st.lists(SCALES, min_size=1, max_size=3), grids(), st.integers(-3, 2), st.sampled_from(FLOATS), st.data()
)
def test_per_channel(scales, grid, axis, dtype, data):
    (codes, bounds, zero_point), exact = grid, data.draw(st.booleans())
    scales = torch.tensor(scales, dtype=data.draw(st.sampled_from([torch.float32, torch.float64, dtype])))
    zero_points = torch.full((len(scales),), zero_point) - (torch.arange(len(scales)) % 2 * (zero_point > 0))
    x = around_ties(scales).unflatten(1, (2, -1)).movedim(0, axis).to(dtype).contiguous()

    def model(x):
        quantized = qd.quantize_per_channel(x, scales, zero_points, axis, *bounds, codes)
        return quantized, qd.dequantize_per_channel(
            quantized, scales, zero_points, axis, *bounds, codes, out_dtype=dtype
        )

    assert_codes_match(model, (x,), exact, step=scales.max().item())


@given(st.lists(SCALES, min_size=2, max_size=3), grids(), st.sampled_from(FLOATS), st.data())
def test_per_token_adds_its_zero_point_before_rounding(scales, grid, dtype, data):
    codes, bounds, zero_point = grid
    scales = torch.tensor(scales, dtype=data.draw(st.sampled_from([torch.float32, torch.float64, dtype])))[
        :, None
    ]
    zero_points = torch.full(scales.shape, zero_point)

    def model(x):
        quantized = qd.quantize_per_token(x, scales, zero_points, *bounds, codes)
        return quantized, qd.dequantize_per_token(quantized, scales, zero_points, *bounds, codes, dtype)

    assert_identical(model, (around_ties(scales[:, 0]).to(dtype),), exact_rounding=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_source_that_computes_in_half_is_followed_by_default(dtype):
    scales, zero_points = (torch.rand(8, 1) / 30 + 0.01).to(dtype), torch.randint(-9, 9, (8, 1))
    x = torch.randn(8, 256, dtype=dtype)

    def model(x):
        return qd.quantize_per_token(x, scales, zero_points, -128, 127, torch.int8)

    assert not torch.equal(model(x), model(x.float()))
    assert_identical(model, (x,))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "dtype", [torch.int16, torch.uint16, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2]
)
@pytest.mark.parametrize("zero_point", [0, 3])
def test_wide_and_float_codes_between_a_pair(dtype, zero_point):
    x = torch.cat([around_ties(0.3), torch.randn(500) * 3000]).reshape(2, -1)

    def model(x):
        return [dq(q(x, 0.3, zero_point, dtype).t(), 0.3, zero_point, out) for out in FLOATS]

    assert_identical(model, (x,), exact_rounding=True)


@pytest.mark.parametrize("overload", ["tensor", "tensor2"])
@pytest.mark.parametrize("at_run_time", [False, True])
def test_tensor_overloads(overload, at_run_time):
    parameters = (torch.tensor(0.07), torch.tensor([9]))
    bounds = (0, 255) if overload == "tensor" else (torch.tensor(0), torch.tensor(255))

    def model(x, *given):
        arguments = (*(given or parameters), *bounds, torch.uint8)
        codes = getattr(qd.quantize_per_tensor, overload)(x, *arguments)
        return codes, getattr(qd.dequantize_per_tensor, overload)(codes, *arguments)

    assert_identical(model, (around_ties(0.07), *parameters * at_run_time), exact_rounding=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (2, 1, 3, 1, 2)])
@pytest.mark.parametrize("zero_point", [0, 5])
def test_any_shape(shape, zero_point):
    assert_identical(lambda x: qdq(x, 0.125, zero_point), (torch.randn(shape),))


@pytest.mark.parametrize(
    ("dtype", "zero_point", "bounds"), [(torch.uint8, 128, None), (torch.uint8, 37, (0, 127))]
)
def test_a_zero_point_that_can_be_shifted_away_is_native(dtype, zero_point, bounds):
    report = assert_matches_eager(lambda x: qdq(x, 0.02, zero_point, dtype, bounds), (torch.randn(99) * 2,))
    assert outcomes(report, "quantize") == {"native"}


def test_codes_may_be_read_by_other_ops():
    assert_identical(
        lambda x: (q(x, 0.25, 3, torch.uint8).float(), q(x, 0.25).int() + 1), (torch.randn(9) * 20,)
    )


def test_a_nan_leaves_only_its_own_code_open():
    def model(x):
        return q(x, 0.1), qdq(x, 0.1, 7, torch.uint8)

    x = torch.tensor([1.0, torch.nan, -2.0])
    _, module = checked_module(model, (x,))
    for got, wanted in zip(module(x), model(x), strict=True):
        assert_close(got[~x.isnan()], wanted[~x.isnan()], tolerance=0)


@pytest.mark.parametrize(
    ("model", "x", "advice"),
    [
        (lambda x: q(x, 0.1, 0, torch.int16), torch.randn(4), "use int32"),
        (lambda x: dq(x, 0.1), torch.arange(4, dtype=torch.int16), "cast it to int32"),
        (lambda x: dq(q(x, 0.1), 0.1, out=torch.float64), torch.randn(4), "truncate_double=True"),
    ],
)
def test_what_tensorrt_cannot_hold_is_refused_with_a_way_out(model, x, advice):
    compiled = Compiled()
    report = trtparity.check(model, (x,), min_block_size=1, _compiled=compiled)
    assert_calls_match(compiled.module, model, (x,))
    assert not report.failures
    assert not report.differences
    assert any(advice in node.reason for node in report.nodes if node.outcome == "refused")


@pytest.mark.parametrize("exact", [False, True])
def test_the_cost_of_exact_rounding_in_layers(exact):
    found = layers(build(lambda x: qdq(x, 0.1), (torch.randn(4),), exact_rounding=exact)[1])
    assert found.total() - found["CONSTANT"] == (5 if exact else 2)
