"""Whatever can be called can be checked."""

import dataclasses
import functools
import operator
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.export import Dim

import trtparity
from trtparity.testing import assert_parity

BATCH = Dim("batch", max=9)
ROWS = {0: BATCH}


class Pipeline:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


@pytest.mark.parametrize(
    ("function", "count", "kwargs", "shapes"),
    [
        pytest.param(torch.relu, 1, {}, (ROWS,), id="built-in"),
        pytest.param(torch.relu, 1, {}, ((BATCH, None),), id="axes as a tuple"),
        pytest.param(operator.add, 2, {}, ((ROWS, ROWS),), id="shapes as for *args"),
        pytest.param(torch.cumsum, 1, {"dim": 1}, (ROWS, None), id="keyword"),
        pytest.param(functools.partial(torch.cumsum, dim=1), 1, {}, (ROWS,), id="partial"),
        pytest.param(torch.Tensor.relu, 1, {}, (ROWS,), id="tensor method"),
        pytest.param(torch.ops.aten.relu, 1, {}, (ROWS,), id="op"),
        pytest.param(Pipeline(torch.nn.ReLU()), 1, {}, {"x": ROWS}, id="object"),
    ],
)
def test_a_callable_takes_one_shape_for_each_argument(function, count, kwargs, shapes):
    args = tuple(torch.randn(4, 3) for _ in range(count))
    report = assert_parity(function, args, kwargs=kwargs, dynamic_shapes=shapes)
    assert {1, 4, 9} <= {run.input_shapes[0][0] for run in report.runs}


@pytest.mark.parametrize(
    "wrap",
    [lambda own: own, lambda own: own.__call__, lambda own: lambda x: own(x), functools.partial],
    ids=["object", "method", "closure", "partial"],
)
def test_a_module_inside_a_plain_object_stays_as_it_was(wrap):
    norm = torch.nn.BatchNorm1d(3)
    trtparity.check(wrap(Pipeline(norm)), (torch.randn(4, 3),), min_block_size=1)
    assert norm.num_batches_tracked == 0
    assert not norm.running_mean.any()


SCALE, STATISTICS = torch.ones(3), {"variance": torch.ones(3)}


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


def rescale(x):
    global SCALE
    SCALE = SCALE * 2
    return x * SCALE


def test_whatever_a_callable_reaches_stays_as_it_was(monkeypatch):
    norms = [torch.nn.BatchNorm1d(3) for _ in range(7)]
    outer, slotted = SimpleNamespace(inner=SimpleNamespace(norm=norms[0])), Slotted([(norms[1],)])
    cached = functools.cache(lambda norm=norms[2]: norm)
    weak, mean, scale, calls = weakref.ref(norms[3]), torch.zeros(3), SCALE, 0
    monkeypatch.setattr(operator, "held_by_a_library", norms[4], raising=False)

    class Owner:
        norm, total = norms[5], torch.zeros(3)

        def step(self, x):
            self.total.data.add_(1)
            return self.norm.forward(x)

    def model(x, last=norms[6]):
        nonlocal calls
        calls += 1
        for norm in (
            outer.inner.norm,
            slotted.held[0][0],
            cached(),
            weak(),
            operator.held_by_a_library,
            last,
        ):
            x = norm(x)
        x = torch.nn.functional.batch_norm(x, mean, STATISTICS["variance"], training=True)
        return rescale(Owner().step(x + 1))

    trtparity.check(model, (torch.randn(4, 3),), min_block_size=1)
    assert [(int(each.num_batches_tracked), bool(each.running_mean.any())) for each in norms] == [
        (0, False)
    ] * 7
    assert (calls, SCALE is scale, bool(mean.any()), bool(Owner.total.any())) == (0, True, False, False)
    assert STATISTICS["variance"].eq(1).all()
