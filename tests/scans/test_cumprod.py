import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.beside_eager import assert_close, assert_matches_eager, checked_module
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
from tests.support import assert_identical

cumprod = torch.cumprod
HUGE, TINY = 2.0**100, 2.0**-100

FLOAT_ROWS = {
    "signs_and_zeros": [2, -3, 0, 4],
    "zero_survives_overflow": [0, 1, 1e30, 1e30],
    "zero_survives_a_block_that_overflows": [0, 1, 1, 1, *[1e30] * 30],
    "zero_after_overflow": [HUGE, HUGE, 0, 5],
    "zero_times_infinity_is_nan": [0, 1, 1, 1, 1, INF, 1],
    "infinity_times_zero_is_nan": [-INF, 2, -1, 1, 1, 0, 1],
    "infinity_survives_a_block_that_underflows": [INF, 1, 1, 1, TINY, TINY, -TINY, TINY],
    "nan_sticks": [2, NAN, 0, INF, 1, 1],
    "only_a_block_overflows": [TINY, 1, 1, 1, HUGE, HUGE],
    "only_a_block_underflows": [HUGE, 1, 1, 1, TINY, TINY],
    "returns_from_overflow": [HUGE, HUGE, -HUGE, TINY, TINY, 3],
    "returns_from_underflow": [TINY, TINY, TINY, HUGE, HUGE, 3],
    "subnormals": [2.0**-149, 2.0**127, 2.0**-130, 2.0**127, 2.0**25],
    "largest_finite": [torch.finfo(torch.float32).max, 1, 0.5, 2, 2],
}


@pytest.mark.parametrize("row", FLOAT_ROWS.values(), ids=list(FLOAT_ROWS))
def test_floats(row):
    x = rows(row)
    got, wanted = any_rows(cumprod, torch.float32)(x), x.cumprod(-1)
    assert_same(got, wanted)
    assert_same(got.signbit() & ~got.isnan(), wanted.signbit() & ~wanted.isnan())


def test_check_accepts_those_floats():
    short = [row[:8] for row in FLOAT_ROWS.values()]
    model, args = together((on(cumprod), rows(*short, dtype=dtype)) for dtype in FLOATS)
    _, module = checked_module(model, args)
    for got, x in zip(module(*args), args, strict=True):  # in bf16, eager's own partial products overflow
        assert_close(got, x.double().cumprod(-1).to(x.dtype))


EXACT = {
    "int64_skips_float64": (on(cumprod), torch.tensor([3**17, 3**17, -3, 5, 7, 11])),
    "int32_widens": (on(cumprod), torch.tensor([2**20 + 1, 2**20 + 1, -3], dtype=torch.int32)),
    "fp16_accumulates_in_fp32": (on(cumprod), torch.tensor([1024, 1024, 2.0**-14, 2.0**-14]).half()),
    "input_rounds_to_fp16": (on(cumprod, dtype=torch.float16), torch.full((4,), 1.0004)),
    "floats_truncate_first": (on(cumprod, dtype=torch.int64), torch.tensor([2.9, -2.9, 3.9])),
    "bool_into_float": (on(cumprod, dtype=torch.float32), torch.tensor([True, True, False, True])),
    "int32_wraps": (on(cumprod, dtype=torch.int32), torch.tensor([99999, 99999, 2**40 + 3])),
    "int8_wraps": (on(cumprod, dtype=torch.int8), torch.tensor([100, 3, -7, 301])),
    "uint8_wraps": (on(cumprod, dtype=torch.uint8), torch.tensor([100, 3, -7, 301])),
}


@pytest.mark.parametrize(("model", "x"), EXACT.values(), ids=list(EXACT))
def test_exact(model, x):
    assert_identical(model, (x,))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", FLOATS + WHOLE + NARROW, ids=name)
def test_opinfo(dtype):
    assert_matches_eager(*together(opinfo_cases("cumprod", dtype)))


def test_in_place():
    assert_matches_eager(
        *together(
            [
                (lambda x: x.cumprod_(0), torch.randn(3)),
                (lambda x: (x + 1).cumprod_(0), torch.tensor([99999, 99999]).int()),
            ]
        )
    )


def test_a_diffusion_schedule_matches_float64():
    alphas = 1 - torch.linspace(1e-4, 0.02, 1000)
    assert_matches_eager(on(cumprod), (alphas,))


@given(drawn_rows("int64"))
def test_any_integers(x):
    assert_same(any_rows(cumprod, torch.int64)(x), x.cumprod(-1))


@given(drawn_rows("float32", st.floats(2**-20, 2**20, width=32) | st.sampled_from([0, -1, INF, NAN, -0.375])))
def test_any_floats(x):
    got = any_rows(cumprod, torch.float32)(x)
    torch.testing.assert_close(got, x.cumprod(-1), rtol=x.shape[1] * 2**-24, atol=2**-149, equal_nan=True)
