import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.beside_eager import assert_matches_eager
from tests.scans.cases import FLOATS, INF, NAN, any_rows, drawn_rows, name, on, opinfo_cases, rows, together

logcumsumexp = torch.logcumsumexp

ROWS = {
    "two_minus_infinities": [-INF, -INF, 0],
    "blocks_of_minus_infinity": [*[-INF] * 20, -5],
    "two_infinities": [INF, INF, 0, INF, 1, INF],
    "opposite_infinities": [-INF, INF, -INF, 1, -INF],
    "nan_sticks": [1, NAN, INF, 2, -INF, 3],
    "nan_after_infinity": [INF, 1, 1, 1, 1, NAN, 1],
    "nan_after_minus_infinity": [-INF, NAN, 1],
    "rises_by_thousands": [-3000, -2000, -1000, 0, 1000, 2000, 2000],
    "falls_by_thousands": [2000, 1000, 0, -1000, -2000],
    "ties_add_log_2": [-1000] * 9,
    "gap_overflows": [-3e38, 3e38, -3e38, 3e38],
}


def assert_close_to_eager(x):
    got = any_rows(logcumsumexp, torch.float32)(x)
    torch.testing.assert_close(got, x.logcumsumexp(-1), rtol=1e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("row", ROWS.values(), ids=list(ROWS))
def test_special_values(row):
    assert_close_to_eager(rows(row))


def test_check_accepts_those_values():
    short = [row[:7] for row in ROWS.values()]
    assert_matches_eager(*together((on(logcumsumexp), rows(*short, dtype=dtype)) for dtype in FLOATS))


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_opinfo(dtype):
    assert_matches_eager(*together(opinfo_cases("logcumsumexp", dtype)))


def test_long_rows_in_bf16_accumulate_in_fp32():
    x = torch.stack([torch.zeros(1000), torch.linspace(-1500, 1500, 1000), torch.randn(1000) * 500])
    assert_matches_eager(on(logcumsumexp), (x.bfloat16(),))


@given(drawn_rows("float32", st.floats(-5, 5, width=32) | st.floats(width=32)))
def test_any_floats(x):
    assert_close_to_eager(x)
