"""`build`, the command, and what must not be saved in its place."""

import copy
import io
import json
import zipfile

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.plugin.models import BEYOND_FLOAT32, Positions, WithRefusedNodes
from tests.support import export
from trtparity._host import releases
from trtparity._host.engines import offline, running
from trtparity._host.loading import host
from trtparity.checking.running.compiled import Compiled
from trtparity.report import Binding, Report
from trtparity.shipping.building import checked_engine
from trtparity.testing import without_gpu

X = torch.randn(3, 4)


@pytest.fixture
def builds(monkeypatch):
    """The size of each engine that the builder made for a model."""
    sizes, build = [], offline.build

    def noting(*args):
        sizes.append((built := build(*args)).engine_bytes)
        return built

    monkeypatch.setattr(offline, "build", noting)
    return sizes


def test_the_engine_that_was_checked_is_returned(builds):
    engine = trtparity.build(Positions(), (BEYOND_FLOAT32,))  # fewer than five nodes
    assert isinstance(engine, bytes)
    assert builds == [len(engine)]


def test_bindings_have_the_models_order_and_the_dynamic_ranges():
    def model(x, image):
        first, second = x.sum(1), image.cumsum(0, dtype=torch.uint8)
        return second, first, second

    shapes = ({0: Dim("rows", min=3, max=9)}, None)
    report, _ = checked_engine(model, (X, torch.arange(5, dtype=torch.uint8)), dynamic_shapes=shapes)
    assert report.bindings[:4] == [
        Binding("x", "input", "float32", [-1, 4], [3, 4], [9, 4]),
        Binding("image", "input", "uint8", [5]),
        Binding("output0", "output", "uint8", [5]),
        Binding("output1", "output", "float32", [-1]),
    ]
    assert (len(report.bindings), report.notes) == (4, ["the model's output 2 is the engine's output0 again"])
    assert Report.from_json(report.to_json()).bindings == report.bindings


def test_a_type_that_the_target_lacks_is_listed_as_the_engine_has_it():
    def model(x):
        return trtparity.quantize(x, torch.ones(1, 1), format="fp8")

    for gpu, dtype in (("8.9", "float8_e4m3fn"), ("8.6", "float16")):
        report, _ = checked_engine(model, (X,), gpu=gpu)
        assert report.bindings[1].dtype == dtype
        assert ("another type than the model's" in str(report)) == (gpu == "8.6")


@pytest.mark.parametrize(
    ("model", "x", "options", "cause"),
    [
        (WithRefusedNodes(), torch.randn(4, 32), {}, "is 2 engines and"),
        (lambda x: (x + 1).sin(), X, {"torch_executed_ops": {"torch.ops.aten.sin.default"}}, "1 node in"),
        (lambda x: x.add_(1).sin(), X, {}, "write"),
        (lambda x: x + torch.rand_like(x), X, {}, "FAILED"),
    ],
    ids=["split", "one node outside", "written input", "random"],
)
def test_what_is_not_one_right_engine_gives_its_report(model, x, options, cause):
    with pytest.raises(trtparity.BuildError, match=cause) as caught:
        trtparity.build(model, (x,), **options)
    assert not caught.value.report.ok


holds_constants = not releases.is_before(2, 15)


@pytest.mark.skipif(not holds_constants, reason="older releases leave a constant outside the engine")
def test_an_engine_returns_a_constant():
    report, _ = checked_engine(lambda x: (x.sin(), torch.ones(2)), (X,))
    assert [each.name for each in report.bindings] == ["x", "output0", "output1"]


@pytest.mark.parametrize("extra", [lambda x: x, lambda x: torch.ones(2)][: 1 if holds_constants else 2])
def test_an_engine_lacks_no_output(extra):
    report, engine = checked_engine(lambda x: (x.sin(), extra(x)), (X,))
    assert engine is None
    assert "output 1 is a constant or an input" in report.failures[0].message


def test_torch_tensorrts_runtime_gets_the_engine_without_a_second_build(builds):
    compiled = Compiled(to_ship=True)
    trtparity.check(Positions(), (X,), _compiled=compiled, min_block_size=1, lazy_engine_init=True)
    (partition,) = compiled.partitions
    module = running.runtime_module(partition._interpreter, engine := bytes(partition.engine), {}, "engine")
    assert type(module).__module__.startswith("torch_tensorrt.")
    assert module.serialized_engine is engine
    assert len(builds) == 1


def saved(path, model, x, **options):
    torch.export.save(export(model, (x,), **options), path)
    return path


def test_the_command_writes_the_engine_and_lists_its_bindings(run, tmp_path, builds):
    model = saved(tmp_path / "model.pt2", Positions(), X, dynamic_shapes=({0: Dim("rows", min=3, max=9)},))
    status, out, _ = run("build", model, "-o", tmp_path / "model.engine", "--gpu", "8.6")
    assert (status, [(tmp_path / "model.engine").stat().st_size]) == (0, builds)
    assert "input  x: float32 (-1, 4), from (3, 4) to (9, 4)" in out
    assert "output output0: float32 (-1, 4)" in out
    assert "compute capability 8.6" in out


@pytest.mark.parametrize(
    ("axis", "rows", "most"),
    [(Dim("rows"), 4, 4096), (Dim.AUTO, 5000, 10000), (2 * Dim("half", max=8), 4, 16)],
)
def test_a_saved_program_builds_with_any_kind_of_dynamic_axis(axis, rows, most, run, tmp_path):
    model = saved(tmp_path / "model.pt2", Positions(), torch.randn(rows, 4), dynamic_shapes=({0: axis},))
    status, out, _ = run("build", model, "-o", tmp_path / "model.engine")
    assert (status, f"to ({most}, 4)" in out) == (0, True)


def test_an_argument_that_export_dropped_is_named(run, tmp_path):
    class Difference(torch.nn.Module):
        def forward(self, a, b):
            return a - 2 * b

    torch.export.save(export(Difference(), (X, X)), tmp_path / "model.pt2")
    assert "never reads a," in run("build", tmp_path / "model.pt2", "-o", tmp_path / "model.engine")[1]


def test_a_failing_model_leaves_the_files_as_they_were(run, tmp_path):
    model, old = (
        saved(tmp_path / "model.pt2", WithRefusedNodes(), torch.randn(4, 32)),
        tmp_path / "old.engine",
    )
    old.write_bytes(b"yesterday's")
    status, out, _ = run("build", model, "-o", old)
    assert (status, "a file holds one engine" in out) == (1, True)
    status, out, _ = run(
        "build", model, "-o", tmp_path / "new.engine", "--json", "--html", tmp_path / "page.html"
    )
    assert (status, json.loads(out)["ok"]) == (1, False)
    for flags, cause in [
        (["-o", model], "would overwrite"),
        (["-o", old, "--html", old], "the same file"),
        (["-o", old, "--gpu", "6.1"], "8.6, 8.9"),
        (["-o", tmp_path / "no" / "file"], "No such file"),
        (["-o", tmp_path], "Is a directory"),
    ]:
        status, out, error = run("build", model, *flags)
        assert (status, out, cause in error) == (2, "", True)
    assert old.read_bytes() == b"yesterday's"
    assert {each.name for each in tmp_path.iterdir()} == {"model.pt2", "old.engine", "page.html"}


def test_info_answers_for_the_target(run):
    facts = json.loads(run("info", "--json", "--gpu", "8.6")[1])
    assert (facts["target"], facts["capabilities"]["fp8"], facts["capabilities"]["int4"]) == (
        "8.6",
        False,
        True,
    )
    assert run("info", "--gpu", "6.1")[0] == 2


def test_a_program_that_was_saved_on_cuda_builds_without_one(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        on_cpu = saved(tmp_path / "cpu.pt2", torch.nn.Linear(4, 4), X)
    with zipfile.ZipFile(on_cpu) as source, zipfile.ZipFile(tmp_path / "cuda.pt2", "w") as moved:
        for name in source.namelist():
            data = source.read(name).replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
            moved.writestr(name, data)
    assert b'"type": "cuda"' in (tmp_path / "cuda.pt2").read_bytes()
    assert run("build", tmp_path / "cuda.pt2", "-o", tmp_path / "model.engine")[0] == 0


@pytest.mark.parametrize(
    "save",
    [
        lambda module, path: host().save(module, path, arg_inputs=[X], retrace=True),
        lambda module, path: host().save(module, path, arg_inputs=[X], retrace=False),
        lambda module, path: host().save(module, path, arg_inputs=[X], output_format="torchscript"),
        lambda module, path: torch.export.export(module, (X,)),
        lambda module, path: torch.save(module, io.BytesIO()),
        lambda module, path: copy.deepcopy(module),
    ],
    ids=["retraced", "not retraced", "torchscript", "export", "pickle", "copy"],
)
def test_the_evaluator_is_never_saved_as_an_engine(save, tmp_path):
    with trtparity.enabled(), without_gpu():
        module = host().dynamo.compile(export(Positions(), (X,)), arg_inputs=[X], min_block_size=1)
        with pytest.raises(RuntimeError, match=r"trtparity\.build"):
            save(module, str(tmp_path / "model.ep"))
    assert not list(tmp_path.iterdir())
