"""`associative_scan` with a combine of the user's."""

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan
from torch.export import Dim

from tests.beside_eager import assert_matches_eager
from tests.support import build, layers
from trtparity._host import releases


def recurrence(earlier, later):
    """h = a * h + b, as in a state-space model. It does not commute."""
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def states(a, b):
    return associative_scan(recurrence, (a, b), 1)[1]


def stepwise(a, b):
    h = [b[:, 0]]
    for at in range(1, b.shape[1]):
        h.append(a[:, at] * h[-1] + b[:, at])
    return torch.stack(h, 1)


def operands(batch, length):
    return 1 - torch.rand(batch, length, 3) / 8, torch.randn(batch, length, 3)


def test_a_recurrence_is_checked_like_any_node():
    report = assert_matches_eager(states, operands(2, 21))
    if releases.is_before(2, 15):  # which expands this one recurrence itself, at a static length
        assert any("scan in parallel" in node.reason for node in report.nodes)


def test_one_engine_takes_every_length():
    """The example has one block, which must not narrow the range."""
    axes = {0: Dim("batch", min=1, max=3), 1: Dim("length", min=1, max=40)}
    module, _ = build(states, operands(2, 3), dynamic_shapes=(axes, axes))
    for batch, length in [(1, 1), (3, 4), (2, 5), (1, 16), (2, 17), (3, 40)]:
        args = operands(batch, length)
        torch.testing.assert_close(module(*args), stepwise(*args), rtol=1e-4, atol=1e-4)


def test_the_network_grows_with_the_logarithm_of_the_length():
    def sums(x):
        return associative_scan(torch.add, x, 0)

    short, long = (layers(build(sums, (torch.ones(length),))[1]).total() for length in (16, 1024))
    assert long < 4 * short


def _restarts(earlier, later):
    """A sum that starts again at each flag."""
    return earlier[0] | later[0], torch.where(later[0], later[1], earlier[1] + later[1])


WIDE = torch.tensor([[2**40, 3, -7, 1, 2**35, 4, 9]])
KINDS = {
    "reversed": (lambda x: associative_scan(torch.maximum, x, -1, reverse=True), WIDE),
    "bools_and_int64": (lambda x: associative_scan(_restarts, (x < 2, x), 1), WIDE),
    "one_element": (lambda x: associative_scan(torch.add, x, 0) * 2, WIDE),
    "leaves_that_broadcast": (lambda x: states(x[..., :1].sigmoid(), x), torch.randn(2, 7, 3)),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("model", "x"), KINDS.values(), ids=list(KINDS))
def test_other_combines(model, x):
    assert_matches_eager(model, (x,))
