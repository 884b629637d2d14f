"""Every test here runs with the cumulative layer and with the loop for TensorRT before 10.8."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import trtparity
from tests.beside_eager import assert_calls_match, assert_matches_eager
from tests.scans.cases import (
    FLOATS,
    INF,
    NAN,
    NARROW,
    WHOLE,
    any_rows,
    assert_same,
    drawn_rows,
    name,
    on,
    opinfo_cases,
    rows,
    together,
)
from tests.support import assert_identical, build, layers, outcomes
from trtparity._host.loading import host
from trtparity.testing import ParityError, assert_parity, assuming, without_gpu

cumsum = torch.cumsum
SMALL_STEPS = torch.tensor([16777216, 1, 1, 1, 1, 1], dtype=torch.int32)


@pytest.fixture(autouse=True, params=[True, False], ids=["layer", "loop"])
def native(request):
    with assuming(cumulative=request.param):
        yield request.param


EXACT = {
    "small_steps_survive": (on(cumsum), SMALL_STEPS),
    "int32_sum_does_not_wrap": (on(cumsum), torch.full((3,), 2**30, dtype=torch.int32)),
    "int64_skips_float64": (on(cumsum), torch.tensor([2**53, 1, 1, -(2**62)])),
    "int64_wraps": (on(cumsum), torch.tensor([2**63 - 1, 1, 1])),
    "bool_is_cast": (on(cumsum), torch.tensor([True, False, True])),
    "position_ids": (lambda ids: ids.ne(0).int().cumsum(1), torch.tensor([[7, 8, 0, 9]])),
    "uint8_is_unsigned": (on(cumsum), torch.tensor([255, 128, 200], dtype=torch.uint8)),
    "int8_is_signed": (on(cumsum), torch.tensor([-128, -128, 127], dtype=torch.int8)),
    "fp16_accumulates_in_fp32": (on(cumsum), torch.tensor([2048, 1, 1, 6e4, 6e4, -6e4, -6e4]).half()),
    "bf16_accumulates_in_fp32": (on(cumsum), torch.ones(300, dtype=torch.bfloat16)),
    "nan_and_infinity": (on(cumsum), rows([1, INF, 1, -INF], [NAN], [-INF, 2], [1, 2, NAN])),
    "input_rounds_to_fp16": (on(cumsum, dtype=torch.float16), torch.tensor([1024.4, -1024])),
    "input_rounds_to_bf16": (on(cumsum, dtype=torch.bfloat16), torch.tensor([256.9, -256])),
    "input_overflows_fp16": (on(cumsum, dtype=torch.float16), torch.tensor([7e4, -6e4])),
    "integers_round_to_fp16": (on(cumsum, dtype=torch.float16), torch.tensor([2049, -2048])),
    "floats_truncate_first": (on(cumsum, dtype=torch.int64), torch.tensor([1.9, 1.9, -0.9, 3e10])),
    "int32_wraps": (on(cumsum, dtype=torch.int32), torch.tensor([2**31 - 1, 1, 2**40 + 5, -9])),
    "int8_wraps": (on(cumsum, dtype=torch.int8), torch.tensor([100, 100, 1000, -300])),
    "uint8_wraps": (on(cumsum, dtype=torch.uint8), torch.tensor([200, 100, -50, -1000])),
    "wrapped_uint8_is_read_on": (lambda x: x.cumsum(0, dtype=torch.uint8).float(), torch.tensor([200, 100])),
    "wrapped_int8_is_scanned": (lambda x: x.cumsum(0, dtype=torch.int8).cumsum(0), torch.tensor([99, 99])),
    "wrapped_uint8_is_scanned": (
        lambda x: x.cumsum(0, dtype=torch.uint8).cumsum(0, dtype=torch.uint8),
        torch.tensor([200, 100, 30]),
    ),
    "int16_wraps_on_its_way_to_a_cast": (
        lambda x: x.cumsum(0, dtype=torch.int16).long(),
        torch.tensor([30000, 30000, -99999]),
    ),
    "fp8_input": (on(cumsum, dtype=torch.float32), torch.tensor([448, 0.375, -3]).to(torch.float8_e4m3fn)),
    "zero_d_into_bool": (on(cumsum, dtype=torch.bool), torch.tensor(0.5)),
    "rank_8": (on(cumsum, 2), torch.arange(24).reshape(1, 2, 3, 1, 2, 1, 2, 1)),
}


@pytest.mark.parametrize(("model", "x"), EXACT.values(), ids=list(EXACT))
def test_exact(model, x):
    assert_identical(model, (x,))


def test_the_stock_converter_fails_the_same_check():
    if tuple(map(int, host().__version__.split(".")[:2])) >= (2, 15):
        pytest.skip("this Torch-TensorRT's own cumsum keeps integers")
    with pytest.raises(ParityError, match=r"aten\.cumsum\.default") as failure:
        assert_parity(on(cumsum), (SMALL_STEPS,), stock=True)
    worst = failure.value.report.differences[0]
    assert (worst.got, worst.wanted) == (16777216, 16777221)


def test_the_report_says_which_way(native):
    report = assert_matches_eager(on(cumsum), (SMALL_STEPS,))
    assert outcomes(report, "cumsum") == {"native" if native else "emulated"}
    assert native or "10.8" in report.nodes[0].reason


def test_the_plain_comparison_finds_faults_without_check():
    def model(x):
        return x.cumsum(0), (x / 7).cumsum(0)

    module, _ = build(model, (SMALL_STEPS,))
    assert_calls_match(module, model, (SMALL_STEPS,))
    faults = [
        lambda sums, floats: (sums.float().long(), floats),
        lambda sums, floats: (sums.int(), floats),
        lambda sums, floats: (sums[None], floats),
        lambda sums, floats: (sums, floats.bfloat16().float()),
        lambda sums, floats: (sums, floats * 1.0001),
    ]
    for fault in faults:
        with pytest.raises(AssertionError):
            assert_calls_match(lambda x, fault=fault: fault(*module(x)), model, (SMALL_STEPS,))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", FLOATS + WHOLE + NARROW, ids=name)
def test_opinfo(dtype):
    assert_matches_eager(*together(opinfo_cases("cumsum", dtype)))


@pytest.mark.sweep
@pytest.mark.parametrize("source", FLOATS + WHOLE + NARROW, ids=name)
def test_every_explicit_dtype(source):
    x = torch.tensor([100.7, 0, 99.2, 120.5, 3.3]).to(source)
    results = [each for each in FLOATS + WHOLE + NARROW if each != torch.bool]
    assert_matches_eager(*together((on(cumsum, dtype=result), x) for result in results))


def test_zero_d_and_empty():
    dtypes = (torch.float16, torch.int32, torch.uint8, torch.bool)
    cases = [(on(cumsum, dim), torch.tensor(3).to(dtype)) for dtype in dtypes for dim in (0, -1)]
    cases += [(on(cumsum, dim), torch.ones(2, 0, 3, dtype=dtype)) for dtype in dtypes for dim in (0, 1)]
    assert_identical(*together([*cases, (on(cumsum), torch.ones(0))]))


def test_every_axis_of_one_tensor():
    x = torch.randint(-9, 9, (2, 3, 4)).float()
    assert_identical(lambda x: [x.cumsum(dim) for dim in range(-3, 3)], (x,))


def test_two_scans_of_one_tensor_cannot_merge(native):
    x = torch.tensor([[1.0, 2], [3, 4]])
    network = assert_identical(lambda x: (x.cumsum(0), x.cumsum(1)), (x,)).network
    scans = [layer for layer in network if layer.name.startswith("[CUMULATIVE]")]
    assert len({layer.get_input(0).name for layer in scans}) == (2 if native else 0)


def test_forward_and_reverse():
    assert_identical(lambda x: (x.cumsum(0), x.flip(0).cumsum(0).flip(0)), (torch.tensor([1.0, 2, 3]),))


def test_layers_do_not_grow_with_length(native):
    short, long = (
        layers(assert_identical(on(cumsum), (torch.ones(n),))) for n in (16, 65536 if native else 999)
    )
    assert short == long
    assert (short["CUMULATIVE"], short["RECURRENCE"]) == ((1, 0) if native else (0, 1))


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_long_floats_stay_within_the_bound(dtype):
    assert_matches_eager(on(cumsum, 0), ((torch.randn(1000, 2) + 0.3).to(dtype),))


@pytest.mark.parametrize(
    "x", [torch.randn(2, 5), torch.full((2, 3), 2**30, dtype=torch.int32)], ids=["f", "i"]
)
def test_in_place(x):
    assert_matches_eager(lambda x: (x + 1).cumsum_(1), (x,))
    assert_matches_eager(lambda x: x.cumsum_(1), (x,))


def test_keyword_arguments():
    assert_identical(lambda x: torch.cumsum(input=x, dim=-2, dtype=torch.int32), (torch.ones(3, 2),))


def test_constant_input():
    class Schedule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", SMALL_STEPS)

        def forward(self, x):
            return x + self.steps.cumsum(0)

    assert_identical(Schedule(), (torch.arange(6),))


def test_a_constant_that_is_not_folded():
    codes = torch.tensor([100, 100, -7], dtype=torch.int8)

    def model(x):
        weight = torch.ops.quantized_decomposed.dequantize_per_tensor(codes, 0.5, 0, -128, 127, torch.int8)
        return x + weight.cumsum(0)

    assert outcomes(assert_matches_eager(model, (torch.ones(3),)), "cumsum")


def test_truncate_double():
    cases = [
        (on(cumsum), torch.randn(50, dtype=torch.float64)),
        (on(cumsum, dtype=torch.float64), torch.randn(50)),
        (on(cumsum, dtype=torch.float64), torch.tensor([2**24 + 1, 1, 1])),
        (on(cumsum, dtype=torch.float16), torch.tensor([1024.4, -1024], dtype=torch.float64)),
    ]
    assert_matches_eager(*together(cases), truncate_double=True)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "length", [Dim("length", min=1, max=70), Dim("length")], ids=["bounded", "unbounded"]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool], ids=name)
def test_dynamic_shapes(dtype, length):
    x = (torch.randn(3, 7, 2) * 9).to(dtype)
    shapes = ({0: Dim("batch", min=1, max=4), 1: length},)
    report = assert_matches_eager(
        lambda x: (x.cumsum(1), x.cumsum(-1)),
        (x,),
        dynamic_shapes=shapes,
        more_inputs=[(x.repeat(1, 2, 1)[:1],)],
    )
    assert len(report.runs) >= 4


@pytest.mark.parametrize("shapes", [None, ({1: Dim("length", max=9)},)], ids=["static", "dynamic"])
def test_refittable(shapes):
    def model(x):
        return x.cumsum(0), x.half().cumsum(1), x.cumsum(1, dtype=torch.int8), x.sum().cumsum(0)

    x = torch.full((2, 5), 100.0)
    partition = assert_identical(model, (x,), dynamic_shapes=shapes, immutable_weights=False)
    assert not partition.refit_names


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="refitting loads the engine")
def test_refit_before_a_scan():
    class Model(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(1)

    x, old, new = torch.randn(2, 4).cuda(), Model(4, 8).cuda(), Model(4, 8).cuda()
    with trtparity.enabled(), torch.no_grad():
        settings = {"min_block_size": 1, "immutable_weights": False, "disable_tf32": True}
        module = host().dynamo.compile(torch.export.export(old, (x,)), arg_inputs=[x], **settings)
        module = host().dynamo.refit_module_weights(module, torch.export.export(new, (x,)))
        torch.testing.assert_close(module(x), new(x))


@pytest.mark.parametrize("fewest", [1, 0])
def test_a_scan_feeds_a_slice_size(fewest):
    """An engine takes no empty input, so the second scan converts only if the slice cannot be empty."""

    def model(x, mask):
        count = mask.cumsum(0)[-1].item()
        torch._check(count >= fewest)
        torch._check(count <= 4)
        return x[:count].cumsum(0)

    x, mask = torch.arange(4.0), torch.tensor([True, False, True, True])
    report = assert_matches_eager(model, (x, mask), more_inputs=[(x, x < fewest)], allow_fallback=True)
    assert ("refused" in outcomes(report, "cumsum")) == (not fewest)


def test_torch_compile():
    torch.compiler.reset()
    options = {"min_block_size": 1, "pass_through_build_failures": True}
    with trtparity.enabled(), without_gpu() as partitions:
        got = torch.compile(on(cumsum), backend="tensorrt", options=options)(SMALL_STEPS)
    assert len(partitions) == 1
    assert_same(got, SMALL_STEPS.cumsum(0))


@given(drawn_rows("int64"))
def test_any_integers(native, x):
    assert_same(any_rows(cumsum, torch.int64, native)(x), x.cumsum(-1))


@given(drawn_rows("float32", st.integers(-(2**18), 2**18) | st.sampled_from([INF, -INF, NAN])))
def test_any_floats_that_sum_exactly(native, x):
    assert_same(any_rows(cumsum, torch.float32, native)(x), x.cumsum(-1))


@given(st.lists(st.integers(0, 4), max_size=5), st.sampled_from(FLOATS + WHOLE + NARROW), st.data())
def test_any_shape(shape, dtype, data):
    rank = max(len(shape), 1)
    dim = data.draw(st.integers(-rank, rank - 1))
    assert_matches_eager(on(cumsum, dim), ((torch.rand(shape) * 100).to(dtype),))
