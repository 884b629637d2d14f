"""A compiled module raises where eager does: on an index that is out of range, and on an assertion."""

import copy

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.call.plain import ENTRY_POINTS, Stateful, assert_called_alike, assert_same, compiled, state_of
from trtparity._host.call.results import without_assertions

X, ROWS = torch.arange(12.0).view(4, 3), torch.ones(2, 3)
AT, ZERO = torch.tensor([3, 0]), torch.tensor(0)


def engines(module):
    return [name for name, _ in module.named_children() if name.startswith("_run_on")]


def flags(module):
    return len(module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_async.msg))


@torch.no_grad()
def assert_raises_alike(module, model, *args):
    """Says whether they raised. The module's error must be an assertion's, and not the evaluator's."""
    try:
        wanted = model(*copy.deepcopy(args))
    except (IndexError, RuntimeError, AssertionError):
        with pytest.raises(RuntimeError, match=r"an index of \w+ is out of range|[Aa]ssertion|too large"):
            module(*copy.deepcopy(args))
        return True
    assert_same(module(*copy.deepcopy(args)), wanted)
    return False


def assigned(x, at):
    x = x.clone()
    x[at] = -1.0
    return x


def wide(at):
    return at[:, None].expand(2, 3)


INDEXING = {
    "embedding": lambda x, at: functional.embedding(at, x),
    "embedding_bag": lambda x, at: functional.embedding_bag(at[None], x, mode="sum"),
    "index": lambda x, at: x[at],
    "two indices": lambda x, at: x.T[at % 3, at],
    "index_select": lambda x, at: x.index_select(0, at.int()),
    "gather": lambda x, at: x.gather(0, wide(at)),
    "take": lambda x, at: x[:, 0].take(at),
    "scatter": lambda x, at: x.scatter(0, wide(at), ROWS),
    "scatter_add": lambda x, at: x.scatter_add(0, wide(at), ROWS),
    "scatter_reduce": lambda x, at: x.scatter_reduce(0, wide(at), ROWS, "amax"),
    "index_put": assigned,
    "accumulating": lambda x, at: x.index_put((at,), ROWS, accumulate=True),
    "index_copy": lambda x, at: x.index_copy(0, at, ROWS),
    "index_add": lambda x, at: x.index_add(0, at, ROWS),
    "index_fill": lambda x, at: x.index_fill(0, at, -1),
    "one_hot": lambda x, at: functional.one_hot(at, 4),
    "nll_loss": lambda x, at: functional.nll_loss(x.T[:2], at, reduction="none"),
    "max_unpool": lambda x, at: functional.max_unpool1d(x[:1, :2], at[None], 2),
    "select": lambda x, at: x[at[0]],
    "a write to it": lambda x, at: assigned(x, at[0]),
}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "entry", [pytest.param(x, marks=[pytest.mark.weekly] * (x == "compile")) for x in ENTRY_POINTS]
)
def test_each_op_takes_the_indices_that_eager_takes(entry):
    ops = [op for name, op in INDEXING.items() if entry != "torch.compile" or name not in NUMBERS]
    model = Stateful(lambda self, x, indices: [op(x, at) for op, at in zip(ops, indices, strict=True)])
    valid = [AT.clone() for _ in ops]
    module = compiled(model, (X, valid), entry=entry)
    assert not assert_raises_alike(module, model, X, valid)
    for place in range(len(ops)):
        for index in (4, -1, -5):
            given = [*valid[:place], torch.tensor([index, 0]), *valid[place + 1 :]]
            assert assert_raises_alike(module, model, X, given) or index == -1
    assert entry == "torch.compile" or engines(module) == ["_run_on_acc_0"]


NUMBERS = ("select", "a write to it")


def test_positions_at_a_dynamic_length():
    def step(self, x, at):
        return x[at], functional.embedding(torch.arange(x.shape[0]), X), x.index_copy(0, at.abs(), ROWS)

    model = Stateful(step)
    module = compiled(model, (X, AT), dynamic_shapes=({0: Dim("rows", max=8)}, None))
    calls = (X, AT), (X[:2], torch.tensor([-1, 0])), (X[:3], AT), (X.repeat(2, 1)[:5], AT)
    assert [assert_raises_alike(module, model, *each) for each in calls] == [False, False, True, True]
    assert engines(module) == ["_run_on_acc_0"]


def test_indices_that_cannot_be_out_of_range_cost_nothing():
    def step(self, x, at):
        rows = torch.arange(x.shape[0])
        return (
            x[rows, x.argmax(1)],
            x.scatter(1, x.topk(2)[1], 0.0),
            functional.one_hot(x.sort(1)[1], 3),
            x.index_select(1, torch.cat([at.clamp(0, 2), at % 3, (at > 0).long()])),
            x[torch.arange(2 * x.shape[0]) // 2],
            x.roll(1, 0),
            x[:, [0, -3]],
        )

    model = Stateful(step)
    module = compiled(model, (X, AT), dynamic_shapes=({0: Dim("rows", max=8)}, None))
    assert_called_alike(module, model, (X, AT * 9), calls=1)
    assert flags(module) == 0


def asserting(self, x, count):
    torch._assert_async((x >= 0).all(), "an assertion: x is negative")
    torch._assert_async(x[0, 1])
    rows = count.item()
    torch._check(rows * 2 <= 6, lambda: "too large")
    torch._check((x < 99).all().item(), lambda: "too large")
    self.a += 1
    return x * count + self.a


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_the_models_own_assertions(entry):
    model = Stateful(asserting)
    module = compiled(model, (X, ZERO), entry=entry)
    for args in ((X - 0.5, ZERO), (X * 0, ZERO), (X, ZERO + 4), (X * 99, ZERO)):
        assert assert_raises_alike(module, model, *args)
    assert not assert_raises_alike(module, model, X, ZERO + 3)
    assert_same(state_of(module)["a"], model.a)
    if entry != "torch.compile":
        assert engines(module) == ["_run_on_acc_0"]
        assert "_local_scalar_dense" not in module.code  # which would wait for the GPU


def test_a_cuda_graph_can_warm_up_on_made_up_inputs():
    module = compiled(Stateful(lambda self, x, at: x[at]), (X, AT))
    with without_assertions(module):
        module(X, AT + 9)
    with pytest.raises(RuntimeError, match="it must be from -4 to 3"):
        module(X, AT + 9)


def test_a_check_of_a_size_that_depends_on_data():
    def step(self, x):
        found = x[x > 8]
        torch._check(found.shape[0] <= 3)
        return found.sum()

    module = compiled(model := Stateful(step), (X,))
    assert not assert_raises_alike(module, model, X)
    with pytest.raises(RuntimeError, match="<= 3"):
        module(X + 1)


def test_only_the_branch_that_is_taken_raises():
    def inner(x, at):
        torch._assert_async(at[1] == 0, "an assertion in a branch")
        return torch.cond(at[0] > 8, lambda x, at: x[at - 9 * (at > 8)], lambda x, at: x[at] * 2, (x, at))

    model = Stateful(lambda self, x, at, on: torch.cond(on, inner, lambda x, at: x[:2] + 1, (x, at)))
    module = compiled(model, (X, AT, ZERO > 0))
    for on in (True, False):
        given = [3, 0], [4, 0], [10, 0], [13, 0], [0, 1]
        raised = [assert_raises_alike(module, model, X, torch.tensor(at), torch.tensor(on)) for at in given]
        assert raised == [False, on, False, on, on]
    assert engines(module) == ["_run_on_acc_0"]


def test_a_loop_ends_at_the_first_index_that_is_out_of_range():
    def step(self, marks, x, start):
        def goes_on(at, total):
            return marks.index_select(0, at).sum() == 0

        def body(at, total):
            return at + 1, total + x.index_select(0, at)

        return torch.while_loop(goes_on, body, (start, x[:1] * 0))

    model, start = Stateful(step), torch.tensor([0])
    module = compiled(model, (torch.eye(6)[2], X, start))
    calls = (torch.eye(6)[4], start), (torch.eye(6)[5], start), (torch.ones(6), start + 6)
    assert [assert_raises_alike(module, model, marks, X, at) for marks, at in calls] == [False, True, True]
    assert engines(module) == ["_run_on_acc_0"]
