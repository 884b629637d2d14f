"""The evaluator takes only the calls that the runtime would take, and compiled modules make no others."""

import dataclasses

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.call.plain import Stateful, assert_called_alike, assert_same, compiled
from tests.support import export
from trtparity._host import host_api, releases
from trtparity._host.builder import binding_table
from trtparity._host.call import bindings
from trtparity._host.engines.offline import Partition
from trtparity._host.engines.runtime_rules import RuntimeRules
from trtparity._host.loading import host
from trtparity._host.patches.convert_module import building_with
from trtparity._host.patching import replaced
from trtparity.testing import without_gpu

X = torch.arange(12.0).view(3, 4)


def engines_of(module):
    return [each for each in module.children() if isinstance(each, Partition)]


@pytest.fixture(scope="module")
def with_integers():
    def step(self, x, k, count, cache, new, at):
        cache[:, :, at : at + 1] = new
        return x * k, torch.arange(count) + k, x.bfloat16()

    model, args = Stateful(step), (X, 3, 5, torch.zeros(1, 2, 8, 4), torch.ones(1, 2, 1, 4), 2)
    shapes = ({0: Dim("rows", max=9)}, Dim.DYNAMIC, Dim.DYNAMIC, None, None, Dim.DYNAMIC)
    tables, read = [], binding_table.read
    with replaced(binding_table, "read", lambda *args: tables.append(read(*args)) or tables[-1]):
        module = compiled(model, args, dynamic_shapes=shapes)
    return module, model, args, tables[-1]


def test_integers_enter_an_engine_at_the_rank_of_their_bindings(with_integers):
    module, model, args, _ = with_integers
    assert_called_alike(module, model, args)
    assert_called_alike(module, model, (X[:1], 10**6, 7, *args[3:5], 6), calls=1)


def test_the_table_is_the_builders(with_integers):
    module, _, _, table = with_integers
    assert table["k"] == ("INT64", (1,), False, False)
    assert table["count"] == ("INT64", (1,), True, True)
    assert table["x"] == ("FLOAT", (-1, 4), False, False)
    (engine,) = engines_of(module)
    assert binding_table.read([], engine.network) == table
    line = "I/O Tensors:\n Name: y, IOMode: Output, DataType: Half, Dimensions: [], Location: Host, "
    assert binding_table.read([f"{line}IsShapeInferenceIO: true"], engine.network) == {
        "y": ("HALF", (), True, True)
    }


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("k", torch.tensor(3), r"must have shape \(1,\), not \(\)"),
        ("k", torch.tensor([3], dtype=torch.int32), "must be torch.int64"),
        ("k", 3, "must be a tensor"),
        ("count", torch.tensor([5, 5]), "must have shape"),
        ("count", torch.tensor(10**6), r"count is \[1000000\], but its engine takes"),
        ("x", X[:0], r"x has the shape \[0, 4\]"),
        ("x", X.repeat(4, 1), r"x has the shape \[12, 4\]"),
    ],
)
def test_a_call_that_the_runtime_refuses_raises(with_integers, name, value, cause):
    module, _, args, _ = with_integers
    (engine,) = engines_of(module)
    given = dict(zip(("x", "k", "count", "cache", "new", "at"), args, strict=True))
    given = {key: torch.tensor([x]) if isinstance(x, int) else x.clone() for key, x in given.items()}
    inputs = [engine.network.get_input(at).name for at in range(engine.network.num_inputs)]
    engine.execute_engine([given[each] for each in inputs])
    with pytest.raises((RuntimeError, TypeError, ValueError), match=cause):
        engine.execute_engine([value if each == name else given[each] for each in inputs])


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("output0", {"is_on_the_host": True}, "wants output0 in the memory of the host"),
        ("count", {"is_on_the_host": False}, "wants count in the memory of the GPU"),
        ("count", {"type": "INT32", "shape": (2,)}, "would write int64"),
    ],
)
def test_an_engine_that_the_runtime_would_misread_never_runs(with_integers, name, change, cause):
    module, _, _, table = with_integers
    rules = RuntimeRules(engines_of(module)[0]._interpreter, table | {name: table[name]._replace(**change)})
    with pytest.raises(RuntimeError, match=cause):
        rules.bind([])


def test_a_size_passes_from_one_engine_to_the_next():
    def step(self, x):
        rows = x.shape[0] * 2
        return (x.repeat(2, 1).view(rows, 4).sum(0).sort()[0] * rows + 1,)

    model = Stateful(step)
    settings = {"torch_executed_ops": {"torch.ops.aten.sort.default"}}
    module = compiled(model, (X,), dynamic_shapes=({0: Dim("rows", max=9)},), **settings)
    assert len(engines_of(module)) == 2
    assert_same(module(X[:2]), model(X[:2]))


def test_an_output_that_may_be_empty_gets_an_allocator():
    model = Stateful(lambda self, x: (x[1:] * 2, x.sum(0)))
    shapes = ({0: Dim.DYNAMIC(max=9)},)
    module = compiled(model, (X,), dynamic_shapes=shapes)
    (engine,) = engines_of(module)
    assert engine._interpreter.ctx.requires_output_allocator
    wanted = [X[:0], X[0]]
    assert_same(engine.execute_engine([X[:1]]), wanted)
    engine._interpreter.ctx.requires_output_allocator = False
    with pytest.raises(RuntimeError, match="leaves the other outputs unwritten"):
        RuntimeRules(engine._interpreter, engine._rules._table).require_outputs(
            dict(zip(("output0", "output1"), wanted, strict=True))
        )


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
def test_a_cache_and_an_output_allocator_never_share_an_engine(monkeypatch):
    """TensorRT-RTX converts no `nonzero`, so another converter here asks for the allocator."""

    def step(self, cache, new):
        cache[:, :, 2:3] = new
        return (cache.sum(2).neg() + 1,)

    converters, neg = host_api.stock_converters(), torch.ops.aten.neg.default
    asking = [dataclasses.replace(each, requires_output_allocator=True) for each in converters[neg]]
    monkeypatch.setitem(converters, neg, asking)
    model, args = Stateful(step), (torch.zeros(1, 2, 8, 4), torch.ones(1, 2, 1, 4))
    module = compiled(model, args)
    assert_called_alike(module, model, args)
    writer, _ = engines_of(module)
    assert writer.aliased_io
    writer._interpreter.ctx.requires_output_allocator = True
    with pytest.raises(RuntimeError, match="updates a cache in place, and also needs an output allocator"):
        RuntimeRules(writer._interpreter, writer._rules._table).bind([])


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have one profile")
def test_an_integer_never_decides_the_profile():
    """The second engine gets the count of rows, and no tensor whose shape would tell it."""

    def step(self, x):
        rows = x.shape[0]
        return (x.reshape(rows, 2, 2).sum(0).sort()[0].expand(rows, 2, 2) * 2,)

    report = trtparity.check(
        Stateful(step),
        (X,),
        dynamic_shapes=({0: Dim("rows", max=9)},),
        profiles=[{"x": ((1, 4), (1, 4), (1, 4))}, {"x": ((2, 4), (3, 4), (9, 4))}],
        torch_executed_ops={"torch.ops.aten.sort.default"},
        min_block_size=1,
    )
    assert (report.engines, report.failures) == (2, [])


@pytest.mark.skipif(not releases.is_before(2, 15), reason="its Python runtime tests the shapes")
def test_the_python_runtime_gets_a_test_of_its_shapes(monkeypatch):
    class Unloaded(torch.nn.Module):
        name = "the engine"

        def forward(self, x):
            return x

        def set_output_tensors_as_unowned(self, unowned):
            pass

    monkeypatch.setattr(bindings, "_has_cpp_runtime", lambda settings: False)
    program = export(lambda x: x.sin(), (X,), ({0: Dim("rows", max=9)},))
    with trtparity.enabled(), without_gpu(), building_with(lambda *_, **__: Unloaded(), []):
        module = host().dynamo.compile(program, arg_inputs=[X], min_block_size=1)
    assert module(X[:1]).shape == (1, 4)
    for wrong in (X.repeat(4, 1), X[:, :3], X[0]):
        with pytest.raises(RuntimeError, match=r"but it takes \[1, 4\] to \[9, 4\]"):
            module(wrong)
