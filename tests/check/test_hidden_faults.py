"""Faults that the outputs hide, or that the graph which `check` follows has too."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.check.faults import aten, check
from trtparity._host import host_api
from trtparity.graph.marks import EQUALS
from trtparity.lowering.normalize import decompositions
from trtparity.lowering.rewriter.decomposition_table import decomposition
from trtparity.reference import registry
from trtparity.testing import without_gpu

X = torch.rand(4, 16) + 0.5
ROWS = {0: Dim("rows", min=2, max=9)}


def hidden(x):
    return (x.tanh() > 0) + x


def in_a_branch(x):
    return torch.cond(x.sum() > 0, hidden, torch.cos, (x,))


def on_a_late_trip(x):
    def body(count, y):
        return count + 1, torch.cond(count == 20, hidden, lambda y: y.cumsum(1) / 16 + 1, (y,))

    return torch.while_loop(lambda count, y: count < 22, body, (torch.tensor(0), x))[1]


@pytest.mark.parametrize(
    ("model", "place"),
    [
        (in_a_branch, 'in the true branch of "cond"'),
        (on_a_late_trip, 'in the body of "while_loop"; in the true branch of "cond"'),
    ],
    ids=["branch", "loop"],
)
def test_a_wrong_node_in_a_body_that_a_later_one_hides(register, model, place):
    def wrong_at_9_rows(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        y = net.add("activation", args[0], net.trt.ActivationType.TANH)
        return net.select(net.reshape(net.binary("EQUAL", net.size(y, 0), 9), [1, 1]), args[0], y)

    register(trtparity.converter(aten.tanh.default), wrong_at_9_rows)
    report = check(model, X, dynamic_shapes=(ROWS,))
    assert (report.first_divergence.op, report.first_divergence.reason) == ("aten.tanh.default", place)
    assert (report.differences[0].input_shapes, len(report.runs) > 1) == ([[9, 16]], True)


@pytest.fixture
def decompose(register):
    return lambda op, function: register(decomposition(op), function)


def test_a_decomposition_that_is_wrong_at_other_sizes_gets_one_verdict(decompose):
    def with_the_examples_count(x, dims, correction=1, **_):
        return (x - x.mean(dims, keepdim=True)).square().mean(dims) * (12 / 11)

    def model(x):
        return functional.layer_norm(x.var(0), [16])  # which hides a gain

    x, options = torch.randn(12, 16).bfloat16(), {"dynamic_shapes": ({0: Dim("rows", min=12, max=24)},)}
    assert check(model, x, **options)
    decompose(torch.ops.prims.var.default, with_the_examples_count)
    assert check(model, x, sizes="given", **options)
    resized = check(model, x, **options)
    given = check(model, x, more_inputs=[(x.repeat_interleave(2, 0),)], sizes="given", **options)
    assert resized.first_divergence.name == "var"
    assert resized.differences == given.differences


def test_a_wrong_decomposition_of_an_op_with_weights_and_sizes(decompose):
    def off(x, *args):
        return decompositions._instance_norm(x, *args) * 1.001

    norm = nn.InstanceNorm1d(2, affine=True)
    decompose(aten.instance_norm.default, off)
    report = check(lambda x: norm(x.sin().view(x.shape[0], 2, 8)) > 0, X, dynamic_shapes=(ROWS,))
    assert report.first_divergence.op == "aten.instance_norm.default"


def test_only_what_was_never_written_counts_as_uninitialised():
    def model(x):
        table = torch.empty(4, 16)
        table[:2] = torch.arange(16.0)
        return (x + table.sin())[:2]

    def folded_with(wrong_row):
        def fold(gm, settings):
            for node in gm.graph.find_nodes(op="get_attr"):
                getattr(gm, node.target).data[wrong_row] += 0.001
            return gm

        with without_gpu(), host_api.lowering_with(fold):
            return check(model, X)

    assert folded_with(3)
    assert not folded_with(1)


@pytest.mark.parametrize(
    ("length", "fault"),
    [
        (131_072, lambda sums: torch.cat([sums[:98_304], sums[98_304:] - sums[98_303]])),
        (4096, lambda sums: torch.cat([sums[:2048], sums[2048:].bfloat16().float()])),
    ],
    ids=["restarts", "bf16"],
)
def test_a_long_cumsum_that_goes_wrong_late(monkeypatch, length, fault):
    x, cumulative = torch.randn(length), registry.FUNCTIONS["CUMULATIVE"]
    monkeypatch.setitem(registry.FUNCTIONS, "CUMULATIVE", lambda *inputs: fault(cumulative(*inputs)))
    assert check(lambda x: x.cumsum(0), x).first_divergence.name == "cumsum"


def test_a_bound_follows_its_elements_through_a_view():
    """Row 0 of the sum may be off by much more than row 1 holds."""
    x = torch.randn(2, 500) * torch.tensor([[1e9], [1.0]])

    def with_gain(share):
        def fuse(gm, settings):
            (node,) = gm.graph.find_nodes(op="call_function", target=aten.cumsum.default)
            del node.meta[EQUALS]
            with gm.graph.inserting_before(node):
                scaled = gm.graph.call_function(aten.mul.Tensor, (node.args[0], 1 + share))
            scaled.meta["val"] = node.meta["val"]
            node.update_arg(0, scaled)
            return gm

        with without_gpu(), host_api.lowering_with(fuse):
            return check(lambda x: x.cumsum(1)[1, 3:], x)

    assert with_gain(0.0)
    assert with_gain(0.01).first_divergence.name == "select"
