"""Loops and conditionals."""

import pytest
import torch

from tests.reference.networks import assert_same, trt
from trtparity import reference


class Loop:
    def __init__(self, net, count=None):
        self.loop = net.network.add_loop()
        self.count = count
        if count is not None:
            self.loop.add_trip_limit(count, trt.TripLimit.COUNT)

    def each(self, tensor, axis=0, reverse=False):
        return self.loop.add_iterator(tensor, axis, reverse).get_output(0)

    def carry(self, initial, advance):
        """A recurrence's value before and after a trip."""
        recurrence = self.loop.add_recurrence(initial)
        recurrence.set_input(1, after := advance(recurrence.get_output(0)))
        return recurrence.get_output(0), after

    def last(self, state):
        return self.loop.add_loop_output(state, trt.LoopOutput.LAST_VALUE).get_output(0)

    def stack(self, value, axis=0, kind="CONCATENATE", length=None):
        output = self.loop.add_loop_output(value, getattr(trt.LoopOutput, kind), axis)
        output.set_input(1, self.count if length is None else length)
        return output.get_output(0)


def branch(net, condition, x, if_true, if_false):
    conditional = net.network.add_if_conditional()
    conditional.set_condition(condition)
    inside = conditional.add_input(x).get_output(0)
    return conditional.add_output(if_true(inside), if_false(inside)).get_output(0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 5])
@pytest.mark.parametrize("shape", [None, (-1, -1)], ids=["static", "dynamic"])
def test_running_sum(net, reverse, length, shape):
    x = torch.randint(2**60, (3, length))
    loop = Loop(net, net.input(torch.tensor(length)))
    item = loop.each(net.input(x, shape), 1, reverse)
    zeros = net.input(torch.zeros(3, dtype=torch.int64), shape and (-1,))
    before, after = loop.carry(zeros, lambda total: net.binary("SUM", total, item))
    sums, total = net.run(loop.stack(after, 1, "REVERSE" if reverse else "CONCATENATE"), loop.last(before))
    assert_same(sums, x.flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1))
    assert_same(total, x.sum(1))


def test_a_long_loop(net):
    x = torch.randint(100, (65536,))
    loop = Loop(net, net.const(len(x)))
    item = loop.each(net.input(x))
    _, after = loop.carry(net.const(0), lambda total: net.binary("SUM", total, item))
    assert_same(net.run(loop.stack(after)), x.cumsum(0))


@pytest.mark.parametrize(("start", "wanted"), [(1, 128), (100, 100)])
def test_while(net, start, wanted):
    loop = Loop(net)
    before, _ = loop.carry(net.input(torch.tensor(start)), lambda x: net.binary("SUM", x, x))
    loop.loop.add_trip_limit(net.binary("LESS", before, net.const(100)), trt.TripLimit.WHILE)
    assert net.run(loop.last(before)).item() == wanted


def test_recurrences_advance_together(net):
    loop = Loop(net, net.const(10))
    a, b = (loop.loop.add_recurrence(net.const(value)) for value in (0, 1))
    a.set_input(1, b.get_output(0))
    b.set_input(1, net.binary("SUM", a.get_output(0), b.get_output(0)))
    assert net.run(loop.stack(a.get_output(0))).tolist() == [0, 1, 1, 2, 3, 5, 8, 13, 21, 34]


def test_nested_loops_restart_and_only_the_outer_result_is_tapped(net):
    x = torch.arange(6).reshape(2, 3)
    rows, columns, zero = net.const(2), net.const(3), net.const(0)
    outer, inner = Loop(net, rows), Loop(net, columns)
    item = inner.each(outer.each(net.input(x)))
    _, after = inner.carry(zero, lambda total: net.binary("SUM", total, item))
    output = outer.stack(inner.stack(after))
    tapped = []
    assert_same(net.run(output, tap=lambda name, value: tapped.append(name) or value), x.cumsum(1))
    assert tapped == [tensor.name for tensor in (rows, columns, zero, output)]


def test_a_loop_after_a_loop(net):
    x = torch.arange(4)
    tensor = net.input(x)
    for _ in range(2):
        loop = Loop(net, net.const(4))
        item = loop.each(tensor)
        tensor = loop.stack(
            loop.carry(net.const(0), lambda total, item=item: net.binary("SUM", total, item))[1]
        )
    assert_same(net.run(tensor), x.cumsum(0).cumsum(0))


@pytest.mark.parametrize(("trips", "length", "message"), [(4, 4, "past the end"), (3, 2, "do not fit")])
def test_too_many_trips(net, trips, length, message):
    loop = Loop(net, net.const(trips))
    with pytest.raises(reference.EvaluationError, match=message):
        net.run(loop.stack(loop.each(net.input(torch.ones(3))), length=net.const(length)))


def test_only_the_chosen_branch_runs(net):
    condition, x = net.input(torch.tensor(True)), net.input(torch.tensor([5, 6]), shape=(-1,))
    output = branch(net, condition, x, *(lambda x, i=i: net.slice(x, (i,), (1,), (1,)) for i in (1, 99)))
    evaluator = net.evaluator(output)
    assert evaluator.run(net.inputs)[output.name].tolist() == [6]
    with pytest.raises(reference.EvaluationError, match="reads 99"):
        evaluator.run({**net.inputs, condition.name: torch.tensor(False)})


def test_a_conditional_in_a_loop(net):
    x = torch.randn(6)
    loop = Loop(net, net.const(6))
    item = loop.each(net.input(x))
    negative = net.binary("LESS", item, net.const(0.0))
    magnitude = branch(net, negative, item, lambda x: net.unary(x, trt.UnaryOperation.NEG), net.identity)
    assert_same(net.run(loop.stack(magnitude)), x.abs())
