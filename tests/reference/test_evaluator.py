"""The evaluator's interface: inputs, the tap, errors and taught layers."""

import pickle
import subprocess
import sys
import weakref

import pytest
import torch

from tests.reference.networks import assert_same, trt
from trtparity import reference
from trtparity.reference.registry import FUNCTIONS


def named(tensor, name):
    tensor.name = name
    return tensor


def test_tap_sees_each_tensor_in_order_and_replaces_it(net):
    x = torch.tensor([1.0, -2.0])
    negated = named(net.unary(net.input(x), trt.UnaryOperation.NEG), "negated")
    doubled = named(net.binary("SUM", negated, negated), "doubled")
    seen = {}

    def tap(name, value):
        seen[name] = value.tolist()
        return x * 10 if name == "negated" else value

    assert_same(net.run(doubled, tap=tap), x * 20)
    assert list(seen.items()) == [("negated", [-1, 2]), ("doubled", [20, -40])]


def test_errors_of_the_tap_stay_its_own(net):
    evaluator = net.evaluator(net.identity(net.input(torch.ones(1))))
    with pytest.raises(ZeroDivisionError):
        evaluator.run(net.inputs, lambda name, value: 1 / 0)
    with pytest.raises(TypeError, match="tap must return a tensor"):
        evaluator.run(net.inputs, lambda name, value: None)


def test_values_are_freed_after_their_last_use(net):
    x = net.input(torch.ones(2))
    for _ in range(10):
        x = net.unary(x, trt.UnaryOperation.NEG)
    values, alive = [], []

    def tap(name, value):
        values.append(weakref.ref(value))
        alive.append(sum(ref() is not None for ref in values))
        return value

    net.run(x, tap=tap)
    assert max(alive) == 2


def test_depth_is_not_limited_by_recursion(net):
    x, one = net.input(torch.tensor([0])), net.const([1])
    for _ in range(3000):
        x = net.binary("SUM", x, one)
    assert net.run(x).tolist() == [3000]


def test_a_layer_may_take_a_later_layer_as_input(net):
    shuffle = net.network.add_shuffle(net.input(torch.arange(6)))
    shuffle.set_input(1, net.const([2, 3]))
    assert_same(net.run(shuffle.get_output(0)), torch.arange(6).reshape(2, 3))


def test_runs_again_at_another_size_and_leaves_inputs_alone(net):
    x = net.input(torch.zeros(1), shape=(-1,))
    output = net.scatter(x, net.const([0]), net.const([9.0]), trt.ScatterMode.ELEMENT)
    evaluator = net.evaluator(output)
    for size in (2, 5):
        value = torch.zeros(size, requires_grad=True)
        assert evaluator.run({x.name: value})[output.name].tolist() == [9] + [0] * (size - 1)
        assert not value.any()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "inputs are"),
        ({"x0": torch.ones(1, 2), "y": torch.ones(1)}, "inputs are"),
        ({"x0": torch.ones(1, 2, dtype=torch.float64)}, "must be torch.float32"),
        ({"x0": torch.ones(1, 3)}, r"shape \(-1, 2\)"),
        ({"x0": torch.ones(2)}, r"shape \(-1, 2\)"),
    ],
)
def test_bad_inputs(net, inputs, message):
    evaluator = net.evaluator(net.identity(net.input(torch.ones(1, 2), shape=(-1, 2))))
    with pytest.raises(ValueError, match=message):
        evaluator.run(inputs)


def test_a_gather_out_of_range_stores_zero(net):
    x = net.input(torch.tensor([[1, 2], [3, 4]]))
    assert net.run(net.gather(x, net.const([2, -1, -3]), 1)).tolist() == [[0, 2, 0], [0, 4, 0]]


FAULTS = {
    "gather": (lambda net, x: net.gather(x, net.const([-1]), 0), "on a dynamic axis undefined"),
    "slice": (lambda net, x: net.slice(x, (2,), (3,), (1,)), "reads 2 to 4"),
    "reshape": (lambda net, x: net.shuffle(x, reshape_dims=(3,)), "invalid for input of size 4"),
}


@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=list(FAULTS))
def test_a_failure_names_its_layer(net, fault, message):
    output = fault(net, net.input(torch.ones(4), shape=(-1,)))
    net.network.get_layer(net.network.num_layers - 1).name = "culprit"
    with pytest.raises(reference.EvaluationError, match=message) as caught:
        net.run(output)
    assert type(caught.value) is reference.EvaluationError
    assert pickle.loads(pickle.dumps(caught.value)).layer_name == "culprit"


def test_assertion_layers_run_though_no_output_needs_them(net):
    flag = net.input(torch.tensor(True))
    net.network.add_assertion(flag, "the flag is down")
    evaluator = net.evaluator(output := net.const([1]))
    assert evaluator.run(net.inputs)[output.name].tolist() == [1]
    with pytest.raises(reference.EvaluationError, match="the flag is down"):
        evaluator.run({flag.name: torch.tensor(False)})


def test_unused_layers_do_not_run(net):
    x = net.input(torch.ones(4))
    net.gather(x, net.const([99]), 0)
    assert_same(net.run(net.identity(x)), torch.ones(4))


def test_an_unknown_layer_can_be_taught(net, monkeypatch):
    monkeypatch.delitem(FUNCTIONS, "SOFTMAX")
    x = torch.randn(2, 3)
    output = net.softmax(net.input(x), axes=2, name="mystery")
    evaluator = net.evaluator(output)
    with pytest.raises(reference.UnknownLayerError, match=r"mystery.*SOFTMAX") as caught:
        evaluator.run(net.inputs)
    assert caught.value.layer_name == "mystery"
    assert isinstance(caught.value, reference.EvaluationError)

    @reference.layer("SOFTMAX")
    def softmax(layer, x):
        return x.double().softmax(layer.axes.bit_length() - 1)

    assert_same(evaluator.run(net.inputs)[output.name], x.double().softmax(1).float())


def test_an_unknown_option_is_not_guessed(net):
    with pytest.raises(reference.UnknownLayerError, match=r"CAST.*INT4"):
        net.run(net.cast(net.input(torch.ones(2)), trt.int4))


def test_importing_loads_no_tensorrt():
    code = "import sys, trtparity.reference; print({'tensorrt', 'tensorrt_rtx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
