import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.beside_eager import assert_matches_eager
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
    opinfo_cases,
    rows,
    together,
)
from tests.support import assert_identical, layers

pytestmark = pytest.mark.parametrize("op", [torch.cummax, torch.cummin], ids=name)

FLOAT_ROWS = {
    "later_tie_wins": [1, 3, 3, 0, 0, 3, 0, 3, 1],
    "nan_sticks": [1, NAN, 5, INF, -INF, 2],
    "later_nan_takes_the_index": [NAN, 1, NAN, 2, 3, NAN, 4],
    "only_minus_infinity": [-INF] * 9,
    "only_infinity": [INF] * 9,
    "zeros_of_both_signs_tie": [0.0, -0.0, 0.0, -0.0, -0.0, 0.0],
}


@pytest.mark.parametrize("row", FLOAT_ROWS.values(), ids=list(FLOAT_ROWS))
def test_floats(op, row):
    x = rows(row)
    got, wanted = any_rows(op, torch.float32)(x), op(x, -1)
    assert_same(tuple(got), tuple(wanted))
    assert_same(got[0].signbit(), wanted[0].signbit())


def test_int64_keeps_every_bit(op):
    lowest, highest = -(2**63), 2**63 - 1
    x = rows([2**53 + 1, 2**53, 2**53 + 2, 2**53 - 1], [lowest] * 9, [highest] * 9, dtype=torch.int64)
    assert_same(tuple(any_rows(op, torch.int64)(x)), tuple(op(x, -1)))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", FLOATS + WHOLE + NARROW, ids=name)
def test_opinfo(op, dtype):
    assert_matches_eager(*together(opinfo_cases(op.__name__, dtype)))


def test_uint8_is_read_on(op):
    x = torch.tensor([100, 200, 5, 255], dtype=torch.uint8)
    assert_identical(lambda x: op(x, 0).values.float() + op(x, 0).indices, (x,))
    assert_identical(lambda x: op(op(x, 0).values, 0), (x,))


def test_either_result_alone(op):
    x = torch.tensor([1, NAN, 2])
    indices = layers(assert_identical(lambda x: op(x, 0).indices, (x,)))
    values = layers(assert_identical(lambda x: op(x, 0).values, (x,)))
    assert 2 * values["SELECT"] == indices["SELECT"]


@given(x=drawn_rows("int64", st.integers(-(2**63), 2**63 - 1) | st.integers(2**53 - 1, 2**53 + 1)))
def test_any_integers(op, x):
    assert_same(tuple(any_rows(op, torch.int64)(x)), tuple(op(x, -1)))


@given(x=drawn_rows("float32", st.floats(width=32) | st.integers(-2, 2)))
def test_any_floats(op, x):
    assert_same(tuple(any_rows(op, torch.float32)(x)), tuple(op(x, -1)))
