"""State that `torch.export` drops or misplaces is kept by a plain compile, or the compile raises."""

import pytest
import torch
from torch import nn, ones

import trtparity
from tests.call.plain import assert_same
from trtparity._host.loading import host
from trtparity.testing import without_gpu


def compile_plainly(model):
    with trtparity.enabled(), without_gpu():
        return host().compile(model, ir="dynamo", inputs=[ones(3)], min_block_size=1)


def with_state(step):
    model = type("WithState", (nn.Module,), {"forward": step})()
    model.register_buffer("unset", None)
    model.register_buffer("total", torch.zeros(3))
    model.calls = 0
    return model


def fills_a_table(self, x):
    if self.unset is None:
        self.unset = torch.arange(3.0)
    self.calls += 1
    self.total = self.total + x
    return self.total + self.unset


def adds_up(self, x):
    self.total = self.total + x
    return self.total * 2


def shared():
    return nn.Sequential(*[with_state(adds_up)] * 2)


@pytest.mark.parametrize("make", [lambda: with_state(fills_a_table), shared], ids=["lazy", "shared"])
def test_assignments_reach_their_own_buffers_and_nothing_else(make):
    model, twin = make(), make()
    module, x = compile_plainly(model), torch.full([3], 10.0)
    for _ in range(3):
        assert_same(module(x), twin(x))
    assert_same((x, model(x)), (torch.full([3], 10.0), make()(x)))


def test_a_program_does_not_write_a_lazy_table_into_the_callers_input():
    class Lazy(nn.Module):
        def forward(self, x):
            self.register_buffer("table", torch.arange(3.0))
            return x + self.table

    x = torch.full([3], 10.0)
    module = compile_plainly(torch.export.export(Lazy(), (ones(3),)))
    assert_same((module(x), x), (torch.tensor([10.0, 11, 12]), torch.full([3], 10.0)))


class Anchors(nn.Module):
    """As the head of a YOLO does, it makes a table anew when its class's default no longer fits."""

    shape = None

    def __init__(self):
        super().__init__()
        self.layer, self.table = nn.Linear(3, 3), torch.empty(0)

    def forward(self, x):
        if self.shape != x.shape:
            self.table, self.shape = torch.arange(3.0), x.shape
        return self.layer(x) + self.table


@pytest.mark.parametrize("trace", [compile_plainly, lambda model: trtparity.ptq.quantize(model, [ones(3)])])
def test_an_attribute_that_a_trace_adds_is_removed(trace):
    trace(model := Anchors())
    assert_same(model(ones(3)), model.layer(ones(3)) + torch.arange(3.0))


def test_calibration_leaves_a_lazy_buffer_unset():
    model = with_state(fills_a_table)
    trtparity.ptq.quantize(nn.Sequential(model, nn.Linear(3, 3)), [ones(3)])
    assert model.unset is None


def keeps_its_first_input(self, x):
    self.unset = x * 2 if self.unset is None else self.unset
    return self.unset + x


def counts(self, x):
    self.calls += 1
    return x * (self.calls // 3 + 1)


def sets_data(self, x):
    self.total.data = self.total + x
    return self.total * 2


@pytest.mark.parametrize(
    ("step", "name"), [(keeps_its_first_input, "unset"), (counts, "calls"), (sets_data, "total")]
)
def test_state_that_export_cannot_record_is_an_error(step, name):
    model = with_state(step)
    with pytest.raises(ValueError, match=f"the model changes {name} when it is called"):
        compile_plainly(model)
    assert (model.unset, model.calls, model.total.tolist()) == (None, 0, [0, 0, 0])
