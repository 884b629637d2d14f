"""The bounds admit what fp32 can give, and little else."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scans.cases import FLOATS, INF, NAN, any_rows, drawn_rows, name
from trtparity.checking.verdict.floats import compare_within
from trtparity.converters.scans.bounds import SCAN_LOSSES

aten = torch.ops.aten
SUM, PRODUCT, LOG = aten.cumsum.default, aten.cumprod.default, aten.logcumsumexp.default
ANY_FLOATS = drawn_rows("float32", st.floats(width=32) | st.floats(-4, 4, width=32))


def difference_of(op, x, got, axis=-1):
    wanted = op(x, axis)
    bound = SCAN_LOSSES[op].bound((x, axis), {}, wanted)
    return compare_within("scan", "", got, wanted, op(x.double(), axis), bound)


def admits(op, x, got):
    return difference_of(op, x, got) is None


@pytest.mark.parametrize(("op", "step"), [(SUM, np.add), (PRODUCT, np.multiply)], ids=["sum", "product"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
@settings(max_examples=50)
@given(x=ANY_FLOATS)
def test_fp32_in_sequence_and_as_a_tree_is_admitted(op, step, dtype, x):
    x = x.to(dtype)
    with np.errstate(all="ignore"):
        sequence, tree = step.accumulate(x.float().numpy(), axis=1), x.float().numpy().copy()
        for reach in (1, 2, 4, 8, 16, 32):
            tree[:, reach:] = step(tree[:, :-reach], tree[:, reach:])
    assert admits(op, x, torch.from_numpy(sequence).to(dtype))
    # Products of stretches need more than fp32's range, which is why the converter has its own exponent.
    assert op is PRODUCT or admits(op, x, torch.from_numpy(tree).to(dtype))


@pytest.mark.parametrize(
    ("op", "function"), [(PRODUCT, torch.cumprod), (LOG, torch.logcumsumexp)], ids=["product", "log"]
)
@settings(max_examples=100)
@given(x=ANY_FLOATS)
def test_the_converters_are_admitted(op, function, x):
    assert admits(op, x, any_rows(function, torch.float32)(x))


def test_the_worst_case_of_a_sum_is_admitted_and_twice_that_is_not():
    x = torch.tensor([1, *[2.0**-24] * 64])
    lost = torch.ones(65)
    assert admits(SUM, x, lost)
    assert not admits(SUM, x, lost - torch.arange(65) * 2.0**-24)


WRONG = {
    "first_sum_is_exact": (SUM, [1.0], [1 + 2**-23]),
    "zeros_add_no_error": (SUM, [*[0.0] * 99, 1], [*[0.0] * 99, 1 + 2**-23]),
    "nan_for_infinity": (SUM, [1, INF], [1, NAN]),
    "finite_for_infinity": (SUM, [1, INF], [1, 3e38]),
    "lost_nan": (SUM, [NAN, 1], [NAN, 1]),
    "lost_sign": (PRODUCT, [2.0, -3], [2.0, 6]),
    "powers_of_two_are_exact": (PRODUCT, [2.0, 0.5, 3], [2, 1, 3 + 2**-22]),
    "zero_must_stay_zero": (PRODUCT, [0, 1, 1e30, 1e30], [0, 0, 0, NAN]),
    "underflow_excuses_only_tiny_errors": (PRODUCT, [1e-30, 1e-30, 0.5], [1e-30, 0, 1e-30]),
    "nan_for_minus_infinity": (LOG, [-INF, -INF], [-INF, NAN]),
    "maximum_for_sum": (LOG, [1000.0, 1000], [1000.0, 1000]),
}


@pytest.mark.parametrize(("op", "x", "got"), WRONG.values(), ids=list(WRONG))
def test_wrong_values_are_found(op, x, got):
    assert not admits(op, torch.tensor(x), torch.tensor(got))


def in_several_orders(step, x):
    """In sequence, as a tree, and in blocks with a running carry."""
    tree = x.numpy().copy()
    for reach in 2 ** np.arange(len(x).bit_length()):
        tree[reach:] = step(tree[:-reach], tree[reach:])
    yield from (step.accumulate(x.numpy()), tree)
    for width in (2, 3, 96):
        blocks = step.accumulate(x.numpy().reshape(-1, width), axis=1)
        blocks[1:] = step(step.accumulate(blocks[:-1, -1])[:, None], blocks[1:])
        yield blocks.flatten()


LONG = 96 * 512
LONG_ROWS = {
    "normal_terms": (SUM, np.add, lambda: torch.randn(LONG)),
    "positive_terms": (SUM, np.add, lambda: torch.rand(LONG)),
    "equal_terms": (SUM, np.add, lambda: torch.full([LONG], 0.1)),
    "normal_factors": (PRODUCT, np.multiply, lambda: 1 + torch.randn(LONG) / 100),
    "factors_near_1": (PRODUCT, np.multiply, lambda: 1 + torch.randn(LONG) / 10_000),
    "equal_factors": (PRODUCT, np.multiply, lambda: torch.full([LONG], 0.9993)),
}


@pytest.mark.parametrize(("op", "step", "row"), LONG_ROWS.values(), ids=list(LONG_ROWS))
def test_a_long_row_is_admitted_in_any_order_and_50_times_that_error_is_not(op, step, row):
    torch.manual_seed(0)
    x = row()
    exact, results = op(x.double(), 0), list(map(torch.from_numpy, in_several_orders(step, x)))
    assert all(admits(op, x, each) for each in results)
    size = exact.abs() if op is PRODUCT else 1
    seen = max(((each - exact) / size).abs().max() for each in results)
    assert (SCAN_LOSSES[op].bound((x, 0), {}, x) / size).max() < 50 * seen


@pytest.mark.parametrize("op", [SUM, PRODUCT, LOG], ids=str)
def test_one_value_just_past_its_bound_is_found(op):
    x = 1 + torch.randn(1000) / 100
    exact, bound = op(x.double(), 0), SCAN_LOSSES[op].bound((x, 0), {}, x)
    assert admits(op, x, (exact + 0.99 * bound).float())
    assert difference_of(
        op, x, exact.index_add(0, torch.tensor([700]), 1.1 * bound[700:701]).float()
    ).index == [700]


def test_sums_that_fp32_holds_exactly_have_no_error():
    x = torch.ones(131_072)
    assert not admits(SUM, x, x.cumsum(0).index_fill(0, torch.tensor(131_071), 131_072 + 2**-6))


def test_an_fp16_accumulator_is_found():
    x = (1 + torch.randn(200) / 50).half()
    for op, step in ((SUM, np.add), (PRODUCT, np.multiply), (LOG, np.logaddexp)):
        assert not admits(op, x, torch.from_numpy(step.accumulate(x.numpy(), dtype=np.float16)))


def test_the_log_bound_stays_tight_on_long_rows():
    x = torch.randn(100_000)
    wanted = x.logcumsumexp(0)
    assert admits(LOG, x, wanted)
    wanted[-1] += 1e-4
    assert not admits(LOG, x, wanted)


def test_rounding_may_reach_infinity_only_where_it_is_near():
    x = torch.tensor([65504, 15.9921875, 2.0**-7 - 2.0**-11]).half()
    assert admits(SUM, x, torch.tensor([65504, 65504, INF]).half())
    assert not admits(SUM, x, torch.tensor([65504, INF, INF]).half())


def test_a_difference_is_located_on_the_scan_axis():
    x = torch.ones(3, 2)
    got = x.cumsum(0)
    got[2, 1] = 7
    difference = difference_of(SUM, x, got, 0)
    assert (difference.index, difference.got, difference.wanted) == ([2, 1], 7, 3)


def test_overflow_of_a_partial_sum_leaves_the_rest_open():
    x = torch.tensor([3e38, 3e38, -3e38])
    assert admits(SUM, x, torch.tensor([3e38, INF, INF]))
    assert not admits(SUM, x, torch.tensor([INF, INF, INF]))
