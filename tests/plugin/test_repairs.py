"""Users' own repairs."""

import pytest
import torch
from torch.nn import functional

import trtparity
from tests.plugin.test_entry_points import jit
from tests.support import build
from trtparity._host import host_api
from trtparity.testing import assert_parity

aten = torch.ops.aten
X = torch.tensor([1.0, -2.0, 4.0])
DYNAMIC = ({0: torch.export.Dim("n", min=2, max=6)},)


@pytest.fixture
def repair():
    registered = []
    yield lambda op, function, **options: registered.append(trtparity.repair(op, **options)(function))
    for function in registered:
        trtparity.unregister(function)


def compiled(model, *args):
    return build(model, args)[0](*args)


def refuses(*args):
    raise trtparity.Refusal("not today")


def shorter_than(length):
    return lambda node: node.meta["val"].numel() < length


@pytest.mark.parametrize("op", [aten.neg.default, aten.neg, "aten.neg.default", "aten::neg"], ids=repr)
def test_it_may_call_its_own_op_and_other_nodes_stay(op, repair):
    repair(op, lambda x: -x + 10, when=shorter_than(3))
    short, long = compiled(lambda x: (-x[:2], -x), X)
    assert (short.tolist(), long.tolist()) == ([9, 12], [-1, 2, -4])


def test_the_latest_that_accepts_wins_also_after_enable(repair):
    repair(aten.neg, lambda x: x + 10)
    with trtparity.enabled():
        repair(aten.neg.default, lambda x: x + 20, when=shorter_than(2))
        repair(aten.neg, refuses)
        assert [each.tolist() for each in compiled(lambda x: (-x[:1], -x[:2]), X)] == [[21], [11, 8]]


def test_unregister_takes_it_back():
    trtparity.unregister(trtparity.repair(aten.neg)(lambda x: x + 10))
    assert compiled(lambda x: -x, X).tolist() == [-1, 2, -4]


def test_repairs_repair_each_other_and_end(repair):
    repair(aten.neg, lambda x: x.abs() + 10)
    repair(aten.abs, lambda x: -x + 100)
    assert compiled(lambda x: -x, X).tolist() == [109, 112, 106]


def test_ours_repair_its_output_and_the_report_names_both(repair):
    def by_halves(x):
        """Not needed."""
        return (x / 2 * -2).long()

    repair(aten.neg, by_halves)
    nodes = assert_parity(lambda x: -x, (torch.tensor([1, 3]),)).nodes
    assert {(node.outcome, node.source_op) for node in nodes} == {("stock", "aten.neg.default")}
    assert nodes[0].reason.startswith("repaired by by_halves (Not needed) and promote_operands")


def test_a_refusal_keeps_the_node_in_pytorch_even_where_ours_has_a_repair(repair):
    repair(aten.div, refuses, when=lambda node: node.args[0].meta["val"].dtype == torch.int64)
    report = assert_parity(lambda n, x: n / 2 + x / 2, (X.long(), X), allow_fallback=True)
    assert [node.reason for node in report.nodes if node.outcome == "refused"] == ["not today"]


def test_a_refused_node_is_not_decomposed_afterwards(repair):
    repair(aten.silu, refuses)
    report = assert_parity(lambda x: functional.silu(x.sin()), (X,), allow_fallback=True)
    assert [(x.op, x.reason) for x in report.nodes if x.outcome == "refused"] == [
        ("aten.silu.default", "not today")
    ]


def test_ours_repair_a_node_behind_a_users_converter():
    stock = host_api.stock_converters()[aten.div.Tensor][0].converter_implementation
    convert = trtparity.converter(aten.div.Tensor)(lambda *arguments: stock(*arguments))
    try:
        assert_parity(lambda x: x.cumsum(0) / 3, (X.long(),))
    finally:
        trtparity.unregister(convert)


def test_torch_executed_ops_come_first(repair):
    repair(aten.neg, lambda x: x + 10)
    assert_parity(
        lambda x: -x.sin(), (X,), allow_fallback=True, torch_executed_ops={"torch.ops.aten.neg.default"}
    )


def test_torch_compile(repair, partitions):
    repair(aten.neg, lambda x: -x + 10)
    assert jit(lambda n: -(n / 2))(torch.tensor([1, 3])).tolist() == [9.5, 8.5]
    assert len(partitions) == 1


def test_dynamic_sizes_and_several_results(repair):
    def as_a_row(x, k):
        return [each[0] for each in x.reshape(1, x.shape[0]).topk(k, 1)]

    repair(aten.topk, as_a_row)
    assert_parity(lambda x: x.exp().cumsum(0).topk(2), (X,), dynamic_shapes=DYNAMIC)


def test_an_op_that_converts_whole_stays_whole(repair):
    repair(aten.linear, lambda x, weight, bias=None: functional.linear(x, weight * 1, bias))
    report = assert_parity(torch.nn.Linear(3, 2), (X[None],))
    assert [node.op for node in report.nodes if node.reason] == ["aten.linear.default"] * len(report.nodes)


def test_it_may_return_its_argument(repair):
    repair(aten.abs, lambda x: x)
    assert_parity(lambda x: x.abs(), (X.abs(),))


def test_a_branch_on_a_dynamic_size_is_refused(repair):
    repair(aten.neg, lambda x: x * -1 if x.shape[0] < 5 else x)
    report = assert_parity(lambda x: -x.sin(), (X,), dynamic_shapes=DYNAMIC, allow_fallback=True)
    assert "dynamic size" in report.nodes[-1].reason


@pytest.mark.parametrize(
    ("body", "when", "message"),
    [
        (lambda x, w: 1 / 0, None, "ZeroDivisionError"),
        (lambda x, w: x.half(), None, "returned torch.float16"),
        (lambda x, w: x[:, :1], None, "where the op returns"),
        (lambda x, w: None, None, "returned None"),
        (lambda x, w: x * w.mul_(2), None, "would write to a constant"),
        (lambda x, w: (x * w).reshape(len(x), 3), None, "fixes a dynamic size"),
        (lambda x, w: x * w, lambda node: node.meta["nothing"], "`when` that raised KeyError"),
    ],
)
def test_a_faulty_repair_is_named(body, when, message, repair):
    def faulty(x, w):
        return body(x, w)

    repair(aten.mul, faulty, when=when)
    weight = X.clone()
    (failure,) = trtparity.check(lambda x: x * weight, (torch.ones(2, 3),), dynamic_shapes=DYNAMIC).failures
    assert "the repair 'faulty' for aten.mul.Tensor" in failure.message
    assert message in failure.message
    assert torch.equal(weight, X)


def test_registering_wrongly():
    with pytest.raises(TypeError, match="not an operator"):
        trtparity.repair(torch.neg)
    with pytest.raises(ValueError, match="names no operator"):
        trtparity.repair("neg")
    with pytest.raises(TypeError, match="when is True"):
        trtparity.repair(aten.neg, when=True)


@pytest.mark.parametrize(
    ("body", "when"),
    [
        (torch.relu, lambda node: node.meta["val"].shape[0] > 4),
        (torch.relu, lambda node: node.meta["val"].shape[0] == 3),
        (lambda x: x.relu() if x.shape[0] > 4 else x, None),
        (lambda x: x if x.shape[0] == 1 else x.relu(), None),
    ],
)
def test_comparing_a_dynamic_size_refuses_the_node_and_leaves_the_range_alone(body, when, repair):
    repair(aten.relu, body, when=when)
    shapes = ({0: torch.export.Dim("rows", min=1, max=20)},)
    report = assert_parity(lambda x: x.relu().cummax(0)[0], (X,), dynamic_shapes=shapes, allow_fallback=True)
    assert "dynamic size" in report.nodes[0].reason


def test_a_comparison_that_the_whole_range_answers_is_fine(repair):
    repair(aten.relu, lambda x: x.clamp(min=0), when=lambda node: node.meta["val"].shape[0] < 1000)
    assert "repaired" in assert_parity(lambda x: x.relu(), (X,), dynamic_shapes=DYNAMIC).nodes[0].reason


def test_a_misspelt_op_of_pytorch_is_an_error():
    with pytest.raises(ValueError, match="names no operator of PyTorch"):
        trtparity.repair("aten.rellu.default")


def test_is_constant_tells_a_weight_from_an_input(repair):
    repair(aten.mul, lambda x, w: x * w + 10 * trtparity.is_constant(w) + trtparity.is_constant(x))
    weight = X.clone()
    assert compiled(lambda x: x * weight, X).tolist() == [11, 14, 26]
