"""`torch.cond` and `torch.while_loop`."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import trtparity
from tests.models.comparing import assert_one_engine
from tests.support import layers
from trtparity.testing import assert_parity

X = torch.rand(4, 16) + 0.5
ROWS = ({0: Dim("rows", min=2, max=8)},)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.convolution = nn.Sequential(nn.Conv1d(1, 1, 3, padding=1), nn.BatchNorm1d(1)).eval()

    def forward(self, x):
        x = torch.cond(
            x.sum() > 0, lambda x: self.first(x).relu(), lambda x: self.second(x) * x.shape[0], (x,)
        )
        return torch.cond(x.shape[0] > 3, lambda x: self.convolution(x[:, None])[:, 0] + x, torch.sin, (x,))


class Loop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, trips):
        def body(count, x):
            return count + 1, torch.cond(count % 2 == 0, lambda y: self.layer(y), lambda y: y.tanh(), (x,))

        return torch.while_loop(lambda count, x: count < trips, body, (torch.tensor(0), x))


def test_branches_around_layers_are_one_engine():
    partition = assert_one_engine(Branches(), (X,), (-X[:3],), dynamic_shapes=ROWS)
    assert layers(partition)["CONDITION"] == 2


def test_a_branch_inside_a_branch():
    def model(x):
        def negative(x):
            return torch.cond(x.sum() > -500, torch.sin, torch.cos, (x,))

        return torch.cond(x.sum() > 0, torch.tanh, negative, (x,))

    assert_one_engine(model, (X,), (-X,), (X * -99,))


def test_a_loop_around_layers_is_one_engine():
    calls = [(X[:rows], torch.tensor(trips)) for rows, trips in ((4, 3), (2, 0), (3, 6))]
    assert layers(assert_one_engine(Loop(), *calls, dynamic_shapes=(*ROWS, None)))["TRIP_LIMIT"] == 1


def test_a_loop_that_counts_in_an_integer_and_fills_a_buffer():
    layer = nn.Linear(16, 16)

    def model(x):
        def body(at, rows):
            return at + 1, rows.index_copy(0, torch.full((1,), at), layer(x[at % 4])[None])

        count, rows = torch.while_loop(lambda at, rows: at < x.shape[0], body, (0, torch.zeros_like(x)))
        return rows * count

    assert_one_engine(model, (X,))


@pytest.mark.parametrize("is_fast", [True, False])
def test_a_constant_branch_beside_one_in_pytorch_under_either_partitioner(is_fast):
    def model(x):
        x = torch.cond(x.sum() > 0, lambda x: torch.ones(4, 16), torch.clone, (x,))
        return torch.cond(x.sum() > 0, torch.lgamma, torch.neg, (x + 1,)) * 2

    report = assert_parity(
        model, (X,), more_inputs=[(-X,)], allow_fallback=True, use_fast_partitioner=is_fast
    )
    assert [node.outcome == "refused" for node in report.nodes if node.op == "cond"] == [False, True]


def test_repairs_apply_inside():
    def model(ids):
        halves, index = torch.cond(
            ids.sum() > 0, lambda x: (x * 0.5, x.argmax()), lambda x: (x / 3, x.sum()), (ids,)
        )
        return torch.while_loop(lambda x: x.sum() < 99, lambda x: (x + ids.abs() / 2,), (halves,)), index

    assert_one_engine(model, (torch.tensor([1, 3, 5]),), (torch.tensor([-1, -3, 2]),))
    report = assert_parity(model, (torch.tensor([1, 3, 5]),))
    assert "repaired by promote_operands" in next(node.reason for node in report.nodes if "cond" in node.op)


def test_a_weight_in_a_branch_stays_narrow():
    codes, scales = torch.randint(-127, 128, (16, 16), dtype=torch.int8), torch.rand(16, 1) / 99 + 0.01

    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x @ (codes * scales).T, lambda x: -x, (x,))

    assert assert_parity(model, (X,)).constants["INT8"] == codes.numel()


REFUSED = {
    "op": (
        lambda x: torch.cond(x.sum() > 0, lambda x: x.lgamma(), lambda x: -x, (x,)) + 1,
        "aten.lgamma.default in its true branch cannot be in an engine",
    ),
    "size": (
        lambda x: torch.cond(x.sum() > 0, lambda x: x[:2] + 1, lambda x: -x, (x,)).sum() + x,
        "the size of its result depends on data",
    ),
}


@pytest.mark.parametrize(("model", "reason"), REFUSED.values(), ids=list(REFUSED))
def test_what_cannot_convert_stays_in_pytorch_with_the_reason(model, reason):
    report = assert_parity(model, (X,), allow_fallback=True)
    assert reason in next(node.reason for node in report.nodes if "cond" in node.op)


def test_a_converter_that_fails_in_a_body_sends_the_loop_to_pytorch():
    def model(x):
        (y,) = torch.while_loop(lambda x: x.sum() < 99, lambda x: (x + (x > 0).sign() * x.tanh(),), (x,))
        return y * 2

    assert_parity(model, (X,))

    @trtparity.converter(torch.ops.aten.tanh.default)
    def failing_tanh(ctx, target, args, kwargs, name):
        raise ValueError("no tanh")

    try:
        report = trtparity.check(model, (X,), min_block_size=1)
    finally:
        trtparity.unregister(failing_tanh)
    assert report.ok
    assert [node.op for node in report.nodes if node.outcome == "refused"] == ["while_loop"]


def test_check_names_a_wrong_node_in_a_branch_in_a_loop():
    @trtparity.converter(torch.ops.aten.tanh.default)
    def wrong_tanh(ctx, target, args, kwargs, name):
        return trtparity.Net(ctx, name).unary("SIN", args[0])

    try:
        node = trtparity.check(Loop(), (X, torch.tensor(3)), min_block_size=1).first_divergence
    finally:
        trtparity.unregister(wrong_tanh)
    assert node.op == "aten.tanh.default"
    assert node.reason == 'in the body of "while_loop"; in the false branch of "cond"'
    assert "test_control_flow.py" in node.line


def test_a_note_names_the_branch_that_no_input_took():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    x = torch.ones(3)
    (note,) = trtparity.check(model, (x,), min_block_size=1).notes
    assert 'no input took the false branch of "cond"' in note
    assert trtparity.check(model, (x,), more_inputs=[(-x,)], min_block_size=1).notes == []
