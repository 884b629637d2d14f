"""Torch-TensorRT's own ops on a scan's integers. Its float cumsum hid that they promote no types."""

import pytest
import torch
from torch.nn import functional

from tests.beside_eager import assert_matches_eager
from tests.scans.cases import name

X = torch.tensor([1, 3, 8, 1, 7], dtype=torch.int32)
FLOATS = torch.tensor([0.5, 1.5, -2.5, 3.25, 2.0])
TABLE = torch.arange(60.0).view(30, 2)
READERS = {
    "fraction": lambda c: (c * 0.5, c + 0.5, c / 3, 1 / c, c / c[-1], c / torch.arange(1, 6)),
    "half": lambda c: c * torch.full((5,), 0.3, dtype=torch.float16),
    "power": lambda c: (c**0.5, 0.9**c, c**2),
    "comparison": lambda c: (c >= 1.5, c == 4.5, c < torch.full((5,), 4.5), c != 4),
    "choice": lambda c: (c.clamp(min=1.5), torch.where(c > 4, c, 0.5), torch.cat([c, torch.tensor([0.5])])),
    "function": lambda c: (c.sqrt(), c.rsqrt(), c.log(), c.sin(), c.sigmoid(), c.tanh(), (-c).exp()),
    "rounding": lambda c: (c.floor(), c.ceil(), c.round(), c.isinf()),
    "logic": lambda c: (torch.logical_and(c - 4, c), torch.logical_not(c - 4)),
    "further_on": lambda c: (
        (c - 1).view(1, 5).sum(0) / 7,
        c.amax(0, keepdim=True) / 8,
        (c > 3) * 0.5,
        c // 3 / 2,
        c % 3 * 0.5,
    ),
    "reduction": lambda c: (
        c.mean(dtype=torch.float32),
        c.sum(dtype=torch.half),
        c.prod(dtype=torch.float32),
    ),
    "division": lambda c: (
        c // 2.5,
        7.5 // c,
        *(c.div(-2.5, rounding_mode=each) for each in ("floor", "trunc")),
    ),
    "remainder": lambda c: (
        c % 2.5,
        c % FLOATS,
        (-c).fmod(2.5),
        (-c).fmod(3),
        c.div(FLOATS, rounding_mode="trunc"),
    ),
    "alpha": lambda c: (torch.add(c * 0.1, c, alpha=0.5), torch.sub(FLOATS, c, alpha=0.5)),
    "copy": lambda c: (
        torch.slice_scatter(c * 0.1, c[:2], 0, 0, 2),
        torch.slice_scatter(c * 0.1, c, 0, 0, 5) * 0.5,
        torch.select_scatter(c * 0.1, c[3], 0, 1),
    ),
    "index": lambda c: functional.embedding(c, TABLE),
}


@pytest.mark.sweep
@pytest.mark.parametrize("read", READERS.values(), ids=list(READERS))
def test_a_cumsum(read):
    assert_matches_eager(lambda x: read(x.cumsum(0)), (X,))


def test_a_scan_pulls_no_unrepaired_division_into_its_engine():
    def model(x, n):
        return ((x + n / 2).cumprod(1).abs().sqrt() * 2 + 1).tanh()

    assert_matches_eager(model, (torch.rand(2, 3), torch.tensor([[1], [3]])), min_block_size=5)


def test_values_and_numbers_beyond_int32():
    def model(x):
        sums = x.cumsum(0)
        return sums - (2**31 + 1), sums == 2**33 + 1, sums.where(x > 1, 7), sums.clamp(max=2**33)

    assert_matches_eager(model, (torch.tensor([2**33, 1, 5]),))


def test_the_other_scans():
    assert_matches_eager(lambda x: (x.cumprod(0) * 0.5, *(each / 2 for each in x.cummax(0))), (X,))


def test_a_fully_masked_row():
    def positions(mask):
        counts = mask.cumsum(1)
        return counts / (counts[:, -1:] + 1e-6)

    assert_matches_eager(positions, (torch.tensor([[True, True, False], [False] * 3]),))


def test_an_integer_matmul_is_exact():
    assert_matches_eager(lambda x: x.cumsum(0)[:, None] @ x.cumsum(0)[None], (X,))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=name)
def test_narrow_results(dtype):
    def counts(x):
        return (x * 10).cumsum(0, dtype=dtype)

    assert_matches_eager(lambda x: (counts(x) * 0.5, counts(x) > 50), (X,))
    report = assert_matches_eager(lambda x: (counts(x) + 100).int() * 2, (X,), allow_fallback=True)
    reasons = [node.reason for node in report.nodes if node.outcome == "refused"]
    assert bool(reasons) == (dtype != torch.int8)  # TensorRT computes on int8, and on neither of the others
    assert all("int32" in each for each in reasons)


def test_more_axes_than_tensorrt_has():
    report = assert_matches_eager(
        lambda x, y: (x.cumsum(-1), y + 1), (X.view(*[1] * 8, 5), X), allow_fallback=True
    )
    assert "at most 8 axes" in report.nodes[0].reason
