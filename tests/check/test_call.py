"""The verdict on the call: each fault of a stock module fails, and the same model passes with the plugin."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.check.faults import check
from trtparity._host import releases

X = torch.tensor([[1.0, 2], [3, 4]])


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.inner, self.calls = step, nn.Linear(2, 2).requires_grad_(False), 0
        self.inner.register_buffer("a", torch.zeros(2, 2))
        self.register_buffer("b", torch.ones(2, 2))

    def forward(self, x):
        return self.step(self, x)


def accumulating(self, x):
    self.inner.a.add_(x)
    return x * 2


def delaying(self, x):
    y = x + self.b
    self.b.copy_(self.inner.a)
    self.inner.a.copy_(x)
    return y


def learning(self, x):
    self.inner.bias.add_(1)
    return self.inner(x)


@dataclass
class Pair:
    a: torch.Tensor
    b: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.check.Pair")

FAULTS = {
    "buffer": (Stateful(accumulating), (X,), "self.inner.a, after the call"),
    "delay": (Stateful(delaying), (X,), "Torch-TensorRT raised"),
    "parameter": (Stateful(learning), (X,), "self.inner.bias, after the call"),
    "input": (lambda x: x.add_(1) * 2, (X,), "does not write to its inputs"),
    "constant": (lambda x: (x * 2, torch.zeros(2, 3)), (X,), "memory of its own"),
    "size": (lambda x: (x * 2, 2 * x.shape[0]), (X,), "got Tensor, wanted int"),
    "number": (lambda x: (x * 2, 3, None), (X,), "outputs are all tensors"),
    "frozen": (lambda x, k: x * k + 1, (X, 3), "k=4, which torch.export froze at 3"),
    "merged": (lambda x, y: x - 2 * y, (X, X), "merges the two"),
    "transposed": (lambda x: x * 2, (X.T,), "Torch-TensorRT raised"),
    "dataclass": (lambda pair: pair.a * pair.b, (Pair(X, X + 1),), "Torch-TensorRT raised"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_the_call_fails_on_stock_alone(name):
    model, args, words = FAULTS[name]
    shapes = ({0: torch.export.Dim("n", min=2, max=3)},) if name == "size" else None
    report = check(model, *args, dynamic_shapes=shapes)
    assert report.ok, str(report)
    assert (words in " ".join(report.warnings)) == (name == "merged")
    if releases.is_before(2, 15) and not releases.is_before(2, 14):  # where the faults were measured
        report = check(model, *args, dynamic_shapes=shapes, stock=True)
        assert (report.ok, words in " ".join(str(report).split())) == (False, True), str(report)


def test_one_tensor_twice_is_judged_as_one():
    def model(x, y):
        return x.add_(1) + y

    assert check(model, X, X + 1)
    assert "shares memory" in check(model, X, X).failures[0].message
    assert not check(model, X, X, stock=True)


def counting(every):
    def step(self, x):
        self.calls += 1
        return x * (1 + self.calls // every)

    return Stateful(step)


@pytest.mark.parametrize(("every", "stock"), [(1, False), (1, True), (5, False)])
def test_a_counter_in_a_python_attribute_fails(every, stock):
    model = counting(every)
    (failure,) = check(model, X, stock=stock).failures
    assert ("changes self.calls on each call" in failure.message, model.calls) == (True, 0)


def test_a_counter_that_does_not_show_is_a_warning():
    report = check(counting(10**6), X)
    assert (report.ok, "self.calls" in report.warnings[0]) == (True, True)


def test_a_counter_beside_a_buffer_fails_on_the_second_call():
    def step(self, x):
        self.calls += 1
        return self.b.add_(x) * self.calls

    report = check(Stateful(step), X)
    assert ("second call" in report.differences[0].where, "self.calls" in str(report)) == (True, True)


def test_a_returned_cache_gets_a_way_out():
    class KeyCache:
        def __init__(self, keys):
            self.keys = keys

    (failure,) = check(lambda x: (x + 1, KeyCache(x * 2)), X).failures
    assert "returns a KeyCache" in failure.message
    assert "use_cache=False" in failure.message


def test_a_spread_that_hides_everything_is_named():
    def model(x):
        for _ in range(8):
            x = (nn.functional.gelu(x) * 40).sin()
        return x

    report = check(model, torch.randn(4096))
    assert (report.ok, "too much to tell right from wrong" in report.notes[0]) == (True, True)
    assert (report.compared, "matches" in str(report)) == ("nodes", False)


def test_an_error_of_the_check_itself_is_no_refusal(monkeypatch):
    def broken(*_):
        raise ZeroDivisionError

    assert check(lambda x, unused: x.sin(), X, 2, stock=True)
    monkeypatch.setattr("trtparity.checking.trials.distance", broken)
    assert "ZeroDivisionError" in check(lambda x, unused: x.sin(), X, 2, stock=True).failures[0].message
