"""The compiled module takes, returns and writes what the model does."""

import collections
import copy
import dataclasses
import io

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.call.plain import ENTRY_POINTS, Stateful, assert_called_alike, assert_same, compiled
from tests.support import Function
from trtparity._host import releases
from trtparity._host.loading import host
from trtparity.testing import without_gpu

X, Y = torch.arange(6.0).view(2, 3), torch.tensor([[5.0, 3, 1], [0, 2, 7]])
Pair = collections.namedtuple("Pair", "first second")
each_entry_point = pytest.mark.parametrize("entry", ENTRY_POINTS)
exporting = pytest.mark.parametrize("entry", ENTRY_POINTS[:2])


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    extra: dict


torch.export.register_dataclass(Batch, serialized_type_name="tests.Batch")


def accumulate(self, given):
    self.a.add_(given["x"].sum(0))
    self.inner.calls += 1
    return {"y": given["x"] * 2 + self.a * self.inner.calls}


def shift(self, x):
    y = x + self.b
    self.b.copy_(self.a)
    self.a.copy_(x[0])
    x.copy_(y)
    return y


def train(self, x):
    self.inner[0].bias.add_(1)
    return self.inner(x)


def keep_and_return(self, x):
    old, new = self.b.clone(), self.a + x[0]
    self.a.copy_(new)
    return old, new, self.b.add_(1), x.mul_(2)


def unlike_tensors(self, x, k, name, nothing):
    return Pair(x * k, [3, None, 0.5, True]), {name: torch.zeros(2, 3), "x": x, "copy": x.clone()}


CASES = {
    "buffers and dicts": (accumulate, ({"x": X},), {}),
    "swap": (shift, (X,), {}),
    "parameter": (train, (X,), {}),
    "returned state": (keep_and_return, (X,), {}),
    "no tensors": (unlike_tensors, (X, 3, "zeros", None), {}),
    "keywords": (lambda self, x, y, *, z: x - y.add_(1) * z[0], (X,), {"z": [X + 1], "y": Y}),
    "dataclass": (lambda self, b: Batch(b.x.add_(b.extra["y"]) * 2, {}), (Batch(X, {"y": Y}),), {}),
    "strided": (lambda self, x, y: x.mul_(2).reshape(-1) + y.reshape(-1), (X.T, Y.T), {}),
    "no result": (lambda self, x: (self.a.zero_(), x.add_(1), None)[2], (X,), {}),
}


@each_entry_point
@pytest.mark.parametrize("name", CASES)
def test_each_call_is_eagers(name, entry):
    step, args, kwargs = CASES[name]
    assert_called_alike(compiled(model := Stateful(step), args, kwargs, entry), model, args, kwargs)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_block_size": 99},
        {"use_fast_partitioner": False},
        {"require_full_compilation": True},
        {"torch_executed_ops": {"torch.ops.aten.add.Tensor", "torch.ops.aten.select.int"}},
    ],
    ids=["no engine", "global partitioner", "full", "split"],
)
@pytest.mark.parametrize("name", ["swap", "returned state", "no tensors"])
def test_the_call_does_not_depend_on_the_partition(name, settings):
    step, args, kwargs = CASES[name]
    assert_called_alike(compiled(model := Stateful(step), args, kwargs, **settings), model, args, kwargs)


@each_entry_point
def test_a_result_is_the_callers_to_change(entry):
    def step(self, x):
        return (
            torch.zeros(2, 3),
            torch.zeros(2, 3),
            torch.ones(6)[:3],
            x.clone(),
            (self.a * 2).view(3, 1),
            x + 1,
        )

    module, x = compiled(model := Stateful(step), (X,), entry=entry), X.clone()
    for _ in range(2):
        got = module(x)
        for result, wanted in zip(got, model(X), strict=True):
            assert_same(result, wanted)
            result.add_(7)
    assert_same(x, X)


@pytest.mark.parametrize("entry", ["dynamo.compile", "torch.compile"])
def test_sizes_are_python_numbers(entry):
    def step(self, x):
        both = torch.cat([x, x + 1])
        return both, 2 * x.shape[0], both.shape[0] + 1, x.shape[0] / 4, x.shape[0] > 3

    model = Stateful(step)
    module = compiled(model, (X,), entry=entry, dynamic_shapes=({0: Dim("rows", max=9)},))
    for x in (X, X.repeat(2, 1)):
        assert_same(module(x), model(x))


def test_attention_without_its_weights():
    model, args = torch.nn.MultiheadAttention(3, 1).eval(), (X, Y, X + 1)
    got = compiled(model, args, {"need_weights": False})(*args, need_weights=False)
    torch.testing.assert_close(got, model(*args, need_weights=False))


def test_a_frozen_value_must_not_change():
    def step(self, x, k, options):
        return x * k + options["shift"] if options["on"] and options["mask"] is None else x

    options = {"shift": 0.0, "on": True, "mask": None}
    module = compiled(model := Stateful(step), (X, 3, options))
    for copied in (module, copy.deepcopy(compiled(model, (X, 3, options), min_block_size=99))):
        assert_same(copied(X, k=3, options=dict(reversed(options.items()))), model(X, 3, options))
        for k, changes, cause in [
            (5, {}, "k is 5, but .* for 3"),
            (3.0, {}, "k is 3.0"),
            (3, {"on": False}, r"options\['on'\] is False"),
            (3, {"mask": X}, r"options\['mask'\] is tensor"),
            (3, {"shift": -0.0}, "shift"),
            (3, {"more": 1}, "options is a dict that holds 4"),
        ]:
            with pytest.raises(ValueError, match=cause):
                copied(X, k, options | changes)


def test_compile_keeps_a_number_variable_where_stock_does():
    model = Stateful(lambda self, x, k: x * k + 1)
    assert_same(compiled(model, (X, 3), entry="compile")(X, 5), model(X, 5))
    module = compiled(Stateful(lambda self, x, k: x + 1 if k > 2 else x), (X, 3), entry="compile")
    with pytest.raises(ValueError, match="k is 1"):
        module(X, 1)


def test_compile_keeps_a_number_variable_on_the_left():
    model = Stateful(lambda self, x, k: (k - x) * (k / (x * 0 + 4)))
    assert_called_alike(compiled(model, (X, 2.0), entry="compile"), model, (X, 0.5))


def test_compile_freezes_a_number_that_an_op_needs_as_one():
    model = Stateful(lambda self, x, k: (x * 2).topk(k)[0])
    module = compiled(model, (X, 2), entry="compile")
    assert_called_alike(module, model, (X, 2))
    with pytest.raises(ValueError, match="k is 1"):
        module(X, 1)


def test_compile_passes_a_number_to_nodes_in_pytorch():
    model = Stateful(lambda self, x, n: x * (torch.arange(3) < n) + n)
    for settings in ({"min_block_size": 9}, {"torch_executed_ops": {"torch.ops.aten.lt.Tensor"}}):
        assert_called_alike(compiled(model, (X, 2), entry="compile", **settings), model, (X, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_compile_computes_on_python_floats_in_float64(dtype):
    model = Stateful(lambda self, x, now, start: (x * (now - start) + 1) / (start / 2**13))
    args = X.to(dtype), 2.0**30 + 0.75, 2.0**30
    module = compiled(model, args, entry="compile")
    assert [name for name, _ in module.named_children()] == ["_run_on_gpu_0", "_run_on_acc_1"]
    assert_called_alike(module, model, args)
    assert_called_alike(module, model, (args[0], 2.0**31 + 0.5, 2.0**31))
    assert_called_alike(compiled(model, args, entry="compile", require_full_compilation=True), model, args)


def test_torch_compile_compiles_again_outside_an_engines_range():
    model = Stateful(lambda self, x, offset: x + offset)
    module = compiled(model, (X, 9), entry="torch.compile")
    for args in [(X, 9), (X, 8), (X, 160000), (X, 0), (X, -3), (X.repeat(2, 1), 1), (X.repeat(5000, 1), 1)]:
        assert_called_alike(module, model, args, calls=1)


@pytest.mark.parametrize(
    ("change", "form"), [(torch.Tensor.half, r"float16 \[3\]"), (torch.Tensor.mean, r"float32 \[\]")]
)
def test_a_buffer_that_is_assigned_another_dtype_or_shape_is_refused(change, form):
    def assigns(self, x):
        self.b = change(self.b + x.sum(0))
        return x * 2

    with pytest.raises(ValueError, match=rf"assigns a torch.{form} to b, .* torch.float32 \[3\]"):
        compiled(Stateful(assigns), (X,))
    report = trtparity.check(Stateful(assigns), (X,), stock=True, min_block_size=1)
    assert report.differences[0].where == "self.b, after the call"


def test_a_copy_into_a_buffer_may_cast():
    copies = Stateful(lambda self, x: x + self.b.copy_(x.sum(0).half()))
    assert_called_alike(compiled(copies, (X,)), copies, (X,))


def test_torch_compile_follows_numbers_that_change():
    model = Stateful(lambda self, x, k: x * k + self.inner.calls.add_(1).item())
    torch._dynamo.reset()
    module = torch.compile(copy.deepcopy(model), backend="tensorrt", options={"min_block_size": 1})
    with (
        trtparity.enabled(),
        without_gpu() as partitions,
        torch._dynamo.config.patch(capture_scalar_outputs=True),
    ):
        for k in (2.0, 3.0, 4.0, 3.0):
            assert_same(module(X, k), model(X, k))
    assert partitions


def test_compile_takes_dynamic_inputs_in_containers_and_keywords_in_any_order():
    def rows():
        return host().Input(min_shape=(1, 3), opt_shape=(2, 3), max_shape=(8, 3), dtype=torch.float32)

    model = Stateful(lambda self, xs, a, b: xs[0] * a - b)
    module = compiled(model, ([rows()],), {"b": X[0], "a": Y[0]}, entry="compile")
    assert_same(module([X.repeat(3, 1)], Y[0], X[0]), model([X.repeat(3, 1)], Y[0], X[0]))


def test_a_tensor_that_no_engine_takes_keeps_its_shape():
    module = compiled(Stateful(lambda self, x, like: x / like.shape[0]), (X, Y))
    with pytest.raises(ValueError, match=r"like is torch.float32 \[4, 3\], but .* \[2, 3\]"):
        module(X, Y.repeat(2, 1))


@exporting
def test_a_written_argument_shares_memory_with_no_other(entry):
    model = Stateful(lambda self, x, y: x.add_(1) + y)
    ours, eagers = (torch.arange(12.0).view(2, 6) for _ in range(2))
    module = compiled(model, (X, Y), entry=entry)
    assert_same((module(ours[:, ::2], ours[:, 1::2]), ours), (model(eagers[:, ::2], eagers[:, 1::2]), eagers))
    for x, y in [(ours[:, :3], ours[:, 2:5]), (ours[:, :3], ours[:, :3]), [X.clone()] * 2]:
        with pytest.raises(ValueError, match=r"writes to [xy], which shares memory with [xy]"):
            module(x, y)
    assert_same(ours, eagers)


def test_torch_compile_gives_eagers_result_on_shared_memory():
    model, ours, eagers = Stateful(lambda self, x, y: x.add_(1) + y), X.clone(), X.clone()
    module = compiled(model, (X, Y), entry="torch.compile")
    assert_same(module(X.clone(), Y), model(X.clone(), Y))
    with pytest.warns(UserWarning, match="shares memory"):
        assert_same((module(ours, ours.view(2, 3)), ours), (model(eagers, eagers.view(2, 3)), eagers))
    assert_same((module(ours, ours), ours), (model(eagers, eagers), eagers))


def test_written_state_shares_memory_with_nothing():
    module = compiled(Stateful(lambda self, x: self.a.add_(1) + x), (X[0],))
    with pytest.raises(ValueError, match=r"writes to self\.a, which shares memory with x"):
        module(module.a)


@exporting
def test_examples_that_export_merged(entry, caplog):
    module = compiled(Stateful(lambda self, x, y: x - 2 * y), (X, X), entry=entry)
    assert "one tensor was the example of x and y" in caplog.text
    assert_same(module(Y, Y.clone()), -Y)
    with pytest.raises(ValueError, match="x differs from y"):
        module(X, Y)
    with pytest.raises(ValueError, match="example of x and y, and the model writes to it"):
        compiled(Stateful(lambda self, x, y: x.add_(1) + y), (X, X), entry=entry)


def test_views_and_writes_cross_a_graph_break():
    def step(self, x):
        y, same = x * 2, x.add_(1)
        row, (left, _) = y[0], x.split([1, 2], 1)
        torch._dynamo.graph_break()
        row.add_(self.a), left.mul_(3), same.sub_(2)
        return y + x

    assert_called_alike(compiled(model := Stateful(step), (X,), entry="torch.compile"), model, (X,))


def test_the_callers_model_is_left_alone():
    model = Stateful(train)
    before = copy.deepcopy(model.state_dict())
    with trtparity.enabled(), without_gpu(), torch.no_grad():
        host().compile(model, ir="dynamo", inputs=[X], min_block_size=1)(X)
    assert_same(model.state_dict(), before)


def test_a_plain_model_gets_the_forward_of_stock():
    program = torch.export.export(Function(lambda x, y: ((x + y).sin(), x * y)), (X, Y))
    with without_gpu():
        stock = host().dynamo.compile(program, arg_inputs=[X, Y], min_block_size=1)
        with trtparity.enabled():
            assert host().dynamo.compile(program, arg_inputs=[X, Y], min_block_size=1).code == stock.code


def test_guards_survive_pickling():
    module = compiled(Stateful(lambda self, x, k: self.a.add_(x[0] * k) + 1), (X, 3), dryrun=True)
    torch.save(module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(loaded(X, 3), module(X, 3))
    with pytest.raises(ValueError, match="k is 4"):
        loaded(X, 4)


@pytest.mark.skipif(releases.is_before(2, 12), reason="older releases take no complex input")
def test_complex_arguments_and_state():
    def step(self, z, x):
        self.turn.mul_(z)
        return {"z": z.mul_(2) + self.turn, "x": x + 1}

    model, z = Stateful(step), torch.complex(X[0], Y[0])
    model.register_buffer("turn", torch.complex(Y[1], X[1]))
    assert_called_alike(compiled(model, (z, X)), model, (z, X))


@pytest.mark.parametrize("entry", ["dynamo.compile", "compile"])
def test_the_old_tensor_of_a_replaced_buffer_keeps_its_values(entry):
    def step(self, x):
        old, part = self.a.add_(1), self.b[1:]
        self.a, self.b = self.b.view(3), old * x[0]
        return old, part, old.unbind()[1], self.a + self.b

    module = compiled(model := Stateful(step), (X,), entry=entry)
    assert_called_alike(module, model, (X,), calls=1)


def test_a_submodule_replaces_its_buffers():
    def step(self, x):
        inner = self.inner
        old, inner.table = inner.calls.view(1), inner.table.to(torch.float16)
        inner.calls = inner.calls + 1
        inner.left, inner.right = inner.right[:], inner.left + x[0]
        return old, inner.left * inner.table + inner.calls

    model = Stateful(step)
    for name in ("left", "right", "table"):
        model.inner.register_buffer(name, torch.arange(3.0) + len(name))
    module = compiled(model, (X,), entry="compile")
    assert trtparity.check(model, (X,), min_block_size=1).ok
    for _ in range(3):
        assert_same(module(X), model(X))

    def grow(self, x):
        self.inner.calls = torch.stack([self.inner.calls] * 2)
        return x * 2

    with pytest.raises(ValueError, match=r"assigns a torch\.int64 \[2\] to inner\.calls"):
        compiled(Stateful(grow), (X,), entry="compile")
