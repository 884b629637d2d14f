"""`%`, `fmod` and `//` of floats equal eager's bit for bit. Eager is the judge, not `check`."""

import math

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.support import build
from trtparity._host import releases
from trtparity.reference.layers import pointwise

STEPS = torch.arange(-3000, 3000) * 0.1


def divide(a, b):
    return a % b, a.fmod(b), a // b


def assert_exact(model, *args, **options):
    module, partition = build(model, args, **options)
    torch.testing.assert_close(module(*args), model(*args), rtol=0, atol=0, equal_nan=True)
    return partition


def operands(count=20000):
    """Quotients of every size below 2**55, half of them next to a whole number."""
    generator = torch.Generator().manual_seed(0)

    def drawn(lowest, highest):
        exponents = torch.randint(lowest, highest, (count,), generator=generator)
        return (torch.rand(count, generator=generator) * 2 - 1) * 2.0**exponents

    divisors, quotients = drawn(-60, 60), drawn(-3, 55)
    return torch.cat([divisors * quotients, divisors * quotients.round()]), divisors.repeat(2)


@pytest.mark.sweep
@pytest.mark.parametrize("op", [torch.remainder, torch.fmod, torch.floor_divide], ids=lambda op: op.__name__)
def test_tensors_of_any_size_take_one_kernel(op):
    assert len(assert_exact(lambda a, b: op(a, b), *operands()).plan.kernels) == 1


@pytest.mark.skipif(not releases.is_before(2, 15), reason="2.15 plans two kernels for the three together")
def test_all_three_share_one_kernel():
    assert len(assert_exact(divide, *operands()).plan.kernels) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_remainders_of_any_two_floats(dtype):
    """In float64: where the quotient overflows, eager's vectorized kernel alone gives NaN."""

    def model(a, b):
        return a.fmod(b), *(a.fmod(torch.tensor(each, dtype=dtype).item()) for each in (0.1, 0.25))

    bits = torch.randint(256, (2, 8000 * dtype.itemsize), generator=torch.Generator().manual_seed(0))
    a, b = bits.to(torch.uint8).view(dtype)
    a[:500] = torch.finfo(dtype).max
    module, _ = build(model, (a, b))
    wanted = [each.to(dtype) for each in model(a.double(), b.double())]
    torch.testing.assert_close(list(module(a, b)), wanted, rtol=0, atol=0, equal_nan=True)


def test_remainders_need_no_exact_division(monkeypatch):
    """A GPU may multiply by the reciprocal."""
    monkeypatch.setitem(pointwise.BINARY, "DIV", lambda a, b: a * b.reciprocal())
    assert_exact(lambda a, b: a.fmod(b), *operands())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_floors_by_a_power_of_two_at_the_ends_of_the_range(dtype):
    limits = torch.finfo(dtype)
    values = torch.tensor([0, 7.5, limits.tiny * limits.eps, limits.max, math.inf, math.nan], dtype=dtype)
    assert_exact(lambda x: [x // each for each in (4, -2, 0.5, 1)], torch.cat([values, -values]))


def test_zeros_infinities_and_the_ends_of_the_range():
    values = torch.tensor([0, 1, 0.1, 2.5, math.inf, math.nan])
    a, b = (each.flatten() for each in torch.meshgrid(*[torch.cat([values, -values])] * 2, indexing="ij"))
    a = torch.cat([a, torch.tensor([3e38, -3e38, 1e-40, 1])])
    b = torch.cat([b, torch.tensor([2.0**120, 2.0**127, 1e-41, 3e38])])
    assert_exact(divide, a, b)
    assert_exact(lambda a, b: a // b, torch.tensor([3e38, -1]), torch.tensor([0.1, 1e-40]))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64], ids=str)
def test_numbers_as_operands(dtype):
    assert_exact(lambda x: (*divide(x, 0.1), x % 0.5, x // -0.5, x % -7.0, 7.3 % x), STEPS.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_truncated_quotients(dtype):
    def model(x, single, many):
        return [x.div(each, rounding_mode="trunc") for each in (0.3, single, many)]

    assert_exact(model, STEPS.to(dtype), torch.tensor(0.3), STEPS.roll(7).to(dtype))


def test_a_dynamic_size_as_the_divisor():
    assert_exact(lambda x: divide(x, x.shape[0]), STEPS * 1e9, dynamic_shapes=({0: Dim("n", max=9999)},))


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_reduction_behind_the_division_builds(dynamic):
    """Fused into the reduction, the division's chain takes the builder exponential time."""

    def model(x):
        return (x // x.shape[0]).sum(0), (x % 3).abs().amax()

    x = torch.arange(-6000, 6000).reshape(3000, 4) * 0.7
    assert_exact(model, x, dynamic_shapes=({0: Dim("n", max=4096)},) if dynamic else None)


def test_times_of_day_from_timestamps():
    assert_exact(lambda t: t % 86400 % 3600 // 60, 1.7e9 + STEPS * 1e4)


def test_check_takes_a_wrong_floor_for_no_rounding():
    report = trtparity.check(lambda x: x // 0.1, (torch.tensor([1.0]),), stock=True, min_block_size=1)
    assert (report.differences[0].got, report.differences[0].wanted) == (10, 9)
