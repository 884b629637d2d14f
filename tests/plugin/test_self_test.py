"""A plain compile tries its conversions, so a fault inside Torch-TensorRT's converters falls back."""

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.call.plain import ENTRY_POINTS, Stateful, assert_same, compiled
from trtparity._host.loading import tensorrt, upstream

X = torch.arange(24.0).reshape(4, 6)
ROWS = ({0: Dim("rows", min=2, max=9)},)


def plant(monkeypatch, path, spoil):
    """`spoil` changes the arguments that one of Torch-TensorRT's converters hands to its implementation."""
    module, name = path.split(":")
    owner = upstream(f"dynamo.conversion.impl.{module}:")
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: right(*spoil(*args), **kwargs))


@pytest.fixture
def flip_on_another_axis(monkeypatch):
    plant(monkeypatch, "slice:flip", lambda *args: (*args[:-1], [1]))


def flips(self, x):
    return (x + 1).flip(0) * 2 + x.flip(0)


@pytest.mark.usefixtures("flip_on_another_axis")
@pytest.mark.parametrize(
    ("entry", "shapes"), [*((each, None) for each in ENTRY_POINTS), ("dynamo.compile", ROWS)]
)
def test_a_wrong_value_falls_back_with_one_warning(caplog, entry, shapes):
    module = compiled(model := Stateful(flips), (X,), entry=entry, dynamic_shapes=shapes)
    assert_same(module(X), model(X))
    (warning,) = (each.getMessage() for each in caplog.records if each.name == "trtparity")
    assert "2 node(s) wrongly" in warning
    assert "aten.flip.default" in warning


@pytest.mark.usefixtures("flip_on_another_axis")
def test_it_raises_where_no_node_may_fall_back():
    with pytest.raises(RuntimeError, match=r"wrongly; without require_full_compilation"):
        compiled(Stateful(flips), (X,), require_full_compilation=True)
    with pytest.raises(trtparity.BuildError, match="where PyTorch gives"):
        trtparity.build(Stateful(flips), (X,))


def test_a_wrong_dynamic_shape_falls_back_without_the_op_being_run(monkeypatch, caplog):
    plant(monkeypatch, "matmul:matrix_multiply", lambda *args: (*args[:4], args[5], args[5]))
    model, args = Stateful(lambda self, a, b: a @ b), (torch.ones(3, 4), torch.ones(4, 4))
    module = compiled(model, args, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},) * 2)
    assert_same(module(*args), model(*args))
    assert "the shape (4, 4) where PyTorch gives (3, 4)" in caplog.text


def test_a_reshape_that_is_valid_only_at_the_example_falls_back(monkeypatch, caplog):
    shuffle = upstream("dynamo.conversion.impl.shuffle:")
    right = shuffle.reshape
    monkeypatch.setattr(shuffle, "reshape", lambda *args, input, shape: right(*args, input, (8, 3)))
    module = compiled(model := Stateful(lambda self, x: (x + 1).reshape(-1, 3)), (X,), dynamic_shapes=ROWS)
    assert_same(module(X[:3]), model(X[:3]))
    assert "an invalid SHUFFLE layer" in caplog.text


def test_a_slice_that_reads_past_the_end_falls_back(monkeypatch, caplog):
    plant(monkeypatch, "slice:slice_op", lambda *args: (*args[:-3], 8, 10, 1))
    module = compiled(model := Stateful(lambda self, x: (x + 1)[:2]), (X,), dynamic_shapes=ROWS)
    assert_same(module(X), model(X))
    assert "it reads 8 to 9 on axis 0, whose length is 4" in caplog.text


def test_a_size_that_is_wrong_only_at_the_end_of_its_range_falls_back(monkeypatch, caplog):
    def saturating(ctx, target, source_ir, name, size, other):
        smaller = upstream("dynamo.conversion.impl.elementwise:min")
        return ctx, target, source_ir, name, smaller(ctx, target, source_ir, f"{name}_min", size, 8), other

    plant(monkeypatch, "elementwise:sub", saturating)
    module = compiled(model := Stateful(lambda self, x: x * (x.shape[0] - 1)), (X,), dynamic_shapes=ROWS)
    assert_same(module(torch.ones(9, 6)), model(torch.ones(9, 6)))
    assert "gives 7 where PyTorch gives 8" in caplog.text


@pytest.mark.usefixtures("flip_on_another_axis")
@pytest.mark.parametrize("shapes", [None, ROWS])
def test_a_wrong_value_in_a_large_tensor_falls_back(caplog, shapes):
    x = torch.randn(4, 300, 500)
    module = compiled(model := Stateful(flips), (x,), dynamic_shapes=shapes)
    assert_same(module(x), model(x))
    assert "on inputs like (4, 300, 500)" in caplog.text


def test_a_node_that_is_wrong_only_once_it_is_shrunk_stays_in_the_engine():
    x = torch.randn(400, 500)  # Torch-TensorRT ignores a negative shift that is longer than its axis
    module = compiled(model := Stateful(lambda self, x: x.roll(-12, 0)), (x,), require_full_compilation=True)
    assert_same(module(x), model(x))


def through(type_name):
    def spoil(ctx, target, source_ir, name, x, other):
        narrow = ctx.net.add_cast(x, getattr(tensorrt().DataType, type_name)).get_output(0)
        return ctx, target, source_ir, name, ctx.net.add_cast(narrow, x.dtype).get_output(0), other

    return spoil


def test_wrong_rankings_and_roundings_fall_back(monkeypatch, caplog):
    for module, name, other in (("topk", "argmax", "argmin"), ("unary", "floor", "ceil")):
        owner = upstream(f"dynamo.conversion.impl.{module}:")
        monkeypatch.setattr(owner, name, getattr(owner, other))
    model, x = Stateful(lambda self, x: (x.argmax(1), x.floor())), X / 4
    assert_same(compiled(model, (x,))(x), model(x))
    assert "2 node(s) wrongly" in caplog.text


def test_a_sum_that_passes_through_int32_falls_back(monkeypatch, caplog):
    plant(monkeypatch, "reduce:sum", lambda *args: (*through("INT32")(*args[:6]), *args[6:]))
    model, x = Stateful(lambda self, x: x.sum(1)), torch.tensor([[2**40, 1, 2]])
    assert_same(compiled(model, (x,))(x), model(x))
    assert "1 node(s) wrongly" in caplog.text


def test_faults_that_only_some_values_show_fall_back(monkeypatch, caplog):
    plant(monkeypatch, "elementwise:add", through("FLOAT"))
    plant(monkeypatch, "elementwise:mul", through("INT32"))
    plant(monkeypatch, "elementwise:eq", lambda *args: (*args[:-1], -args[-1]))
    ids = torch.tensor([-100, 2**24 + 1, 2**33])
    module = compiled(model := Stateful(lambda self, x: (x + 2, x * 3, x == -100)), (ids,))
    assert_same(module(ids), model(ids))
    assert "3 node(s) wrongly" in caplog.text


def test_a_size_that_is_wrong_only_where_it_is_odd_falls_back(monkeypatch):
    def rounding_up(ctx, target, source_ir, name, size, other):
        add = upstream("dynamo.conversion.impl.elementwise:add")
        return ctx, target, source_ir, name, add(ctx, target, source_ir, f"{name}_up", size, 1), other

    plant(monkeypatch, "elementwise:floor_divide", rounding_up)
    model, shapes = Stateful(lambda self, x: x * (x.shape[0] // 8)), ({0: Dim("n", min=2, max=64)},)
    module = compiled(model, (torch.ones(16),), dynamic_shapes=shapes)
    assert_same(module(torch.ones(15)), model(torch.ones(15)))


def test_the_report_counts_the_nodes_that_were_too_large_to_try():
    report = trtparity.check(
        lambda x, y: (x.flip(0), y.flatten()), (X, torch.ones(512, 512)), min_block_size=1
    )
    assert (report.ok, report.untested_nodes) == (True, 1)
    assert "1 node that a plain compile" in str(report)
