"""`save` writes the engines that passed, with all around them. Here the evaluator stands for each engine."""

import copy
import json
import zipfile

import pytest
import torch
from torch.export import Dim

import trtparity
from benchmarks import caches
from tests.call.plain import Stateful, assert_called_alike, assert_same
from tests.call.test_call import CASES, X
from tests.call.test_parameters import EXPORTED, Denoiser, Joined, assert_takes_the_models_calls
from tests.shipping.reading import read_note
from tests.support import export
from trtparity._host import releases
from trtparity._host.engines import offline
from trtparity.checking.running.compiled import Compiled
from trtparity.shipping import bare_engines

pytestmark = pytest.mark.skipif(releases.is_before(2, 14), reason="older releases save only loaded engines")


@pytest.mark.parametrize(
    "name", ["buffers and dicts", "swap", "parameter", "returned state", "keywords", "dataclass"]
)
def test_the_program_keeps_the_call(name, saved):
    step, args, kwargs = CASES[name]
    settings = {"torch_executed_ops": {"torch.ops.aten.mul.Tensor"}}
    _, module = saved(model := Stateful(step), args, kwargs=kwargs, **settings)
    assert_called_alike(module, model, args, kwargs)


def test_the_program_keeps_the_models_parameters(saved):
    args, kwargs = EXPORTED
    assert_takes_the_models_calls(saved(Denoiser(), args, kwargs=kwargs)[1])


def test_the_program_keeps_the_order_of_a_dict_that_the_model_depends_on(saved):
    _, module = saved(lambda batch: torch.cat(list(batch.values())) * 2, ({"p": X, "q": X + 1},))
    with pytest.raises(ValueError, match="in the order"):
        module({"q": X, "p": X})


def test_the_program_keeps_the_order_of_keywords_that_the_model_depends_on(saved):
    _, module = saved(Joined(), (X,), kwargs={"q": X + 1, "p": X + 2})
    assert_same(module(X, q=-X, p=X), Joined()(X, q=-X, p=X))
    with pytest.raises(ValueError, match="q, p, in that order"):
        module(X, p=X, q=-X)


def test_without_a_gpu_a_program_loads_in_the_block_that_saved_it(tmp_path):
    steps = {tmp_path / "up.pt2": lambda x: x * 2 + 1, tmp_path / "down.pt2": lambda x: x * 2 - 1}
    trtparity.save(torch.neg, (X,), tmp_path / "earlier.pt2")
    with trtparity.testing.without_gpu():
        for path, step in steps.items():
            trtparity.save(step, (X,), path)
        for path, step in steps.items():
            assert_same(trtparity.load(path)(X), step(X))
        if not torch.cuda.is_available():
            with pytest.raises(RuntimeError, match="save and load it inside one"):
                trtparity.load(tmp_path / "earlier.pt2")


def test_dynamic_shapes_sizes_and_frozen_values(saved):
    def step(self, x, k, rows):
        y = self.inner(x[:rows]).sort(0)[0] * k
        return {
            "y": y.cumsum(0).reshape(x.shape[1], -1),
            "rows": 2 * x.shape[0],
            "rest": (None, torch.ones(2)),
        }

    model, x = Stateful(step), torch.arange(12.0).view(4, 3)
    shapes, settings = (
        ({0: Dim.DYNAMIC}, None, Dim.DYNAMIC),
        {"torch_executed_ops": {"torch.ops.aten.sort.default"}},
    )
    report, module = saved(model, (x, 3, 2), dynamic_shapes=shapes, sizes="given", **settings)
    assert report.engines == 2
    for given, rows in ((x, 2), (x.repeat(2, 1), 5)):
        assert_same(module(given, k=3, rows=rows), model(given, 3, rows).copy())
    with pytest.raises(ValueError, match="k is 4"):
        module(x, 4, 2)
    with pytest.raises(ValueError, match="rows is 9"):
        module(x, 3, 9)


def test_the_program_raises_where_eager_does(saved):
    def step(self, x, at, count):
        torch._check(count.item() < 4)
        found = x[x > 1]
        torch._check(found.shape[0] <= 4)
        torch._assert_async(x[0, 0] == 0, "x starts with 0")
        self.a += 1
        return x.index_select(0, at) + self.a + found.sum()

    args = X, torch.tensor([1, 0]), torch.tensor(3)
    _, module = saved(model := Stateful(step), args)
    for place, wrong, cause in [
        (0, X - 1, "x starts with 0"),
        (0, X * 2, "<= 4"),
        (1, torch.tensor([2, 0]), "an index of index_select is out of range"),
        (2, torch.tensor(4), "assertion failed"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            module(*args[:place], wrong, *args[place + 1 :])
    assert_called_alike(module, model, args)


def test_a_bare_engine_has_no_flags_and_writes_only_inside_its_tensors():
    def step(cache, new, at, x):
        torch._assert_async(x[0, 0] == 0, "x starts with 0")
        cache.index_copy_(2, at, new)
        return cache.sum(2), x.index_put((at,), x[:1] * 2), x.scatter(1, at[None], -1.0)

    cache, new = torch.zeros(1, 2, 4, 8), torch.ones(1, 2, 1, 8)
    args = cache, new, torch.tensor([1]), X
    report = trtparity.check(step, args, _compiled=(built := Compiled(to_ship=True)), min_block_size=1)
    names = [each.name for each in bare_engines.bindings(built) if each.role == "output"]
    assert (report.ok, names) == (True, ["output0", "output1", "output2", "updated_cache"])
    assert sum("where eager raises" in each for each in bare_engines.notes(built)) == 4
    for at, place in ((4, 3), (-9, 0), (2**32 + 1, 3)):  # the evaluator raises on a write outside
        built.module(written := cache.clone(), new, torch.tensor([at]), X + 1)
        assert_same(written, cache.index_copy(2, torch.tensor([place]), new))


def test_a_detector_with_its_post_processing(saved):
    ops = pytest.importorskip("torchvision.ops")

    def detect(self, x):
        scores, corners = self.inner(x).sigmoid().amax(1), x[:, :2]
        boxes = torch.cat([corners, corners + 2], 1)
        kept = ops.nms(boxes, scores, 0.3)
        return boxes[kept] * 2, scores[kept]

    model = Stateful(detect)
    _, module = saved(model, (torch.randn(9, 3),), dynamic_shapes=({0: Dim("boxes", max=50)},))
    for count in (2, 30):
        with torch.no_grad():
            torch.testing.assert_close(module(x := torch.randn(count, 3)), model(x))


@torch.no_grad()
def test_one_engine_serves_prefill_and_decode(saved):
    pytest.importorskip("transformers")
    model, tokens = caches.from_transformers(1, 4096), Dim("tokens", min=1, max=64)
    given = {"input_ids": torch.tensor([[3, 5, 7]]), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    program = torch.export.export(copy.deepcopy(model), (), given, dynamic_shapes=shapes, strict=True)
    profiles = [{"input_ids": ((1, 2), (1, 8), (1, 16))}, {"input_ids": ((1, 1),) * 3}]
    report, module = saved(program, (), kwargs=given, profiles=profiles, gpu="8.6")
    assert {run.input_shapes[0][1] for run in report.runs} == {1, 2, 3, 8, 16}
    weights, cache = (sum(each.nbytes for each in part) for part in (model.parameters(), model.buffers()))
    assert report.engine_bytes < 1.25 * weights
    assert report.profiles[1].bytes_moved < 1.25 * (weights + cache) < report.profiles[0].bytes_moved
    assert report.profiles[1].shapes["cache_position"] == [[1], [1], [1]]
    for step in range(3, 6):
        torch.testing.assert_close(module(**given), model(**given), atol=1e-2, rtol=1e-2)
        given = {"input_ids": torch.tensor([[step]]), "cache_position": torch.tensor([step])}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.pt2"
    trtparity.save(lambda x: x.cumsum(0), (X,), path, gpu=["8.6", "12.0"])
    return path


def with_note(file, path, **changes):
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(path, "w") as changed:
        for name in source.namelist():
            is_note = name.endswith("trtparity.json")
            changed.writestr(name, json.dumps(read_note(file) | changes) if is_note else source.read(name))


def flipped(data):
    return data[:2000] + bytes([data[2000] ^ 1]) + data[2001:]


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda file, path: path.write_bytes(file.read_bytes()[:-99]), ValueError, "is damaged"),
        (lambda file, path: path.write_bytes(flipped(file.read_bytes())), ValueError, "is damaged"),
        (lambda file, path: path.write_bytes(b""), ValueError, "is not a .pt2 program"),
        (
            lambda file, path: torch.export.save(export(lambda x: x + 1, (X,)), path),
            ValueError,
            "not written by",
        ),
        (lambda file, path: with_note(file, path, format_version=3), ValueError, "upgrade"),
        (
            lambda file, path: with_note(file, path, versions={"tensorrt": "10.3"}),
            RuntimeError,
            "with tensorrt 10.3",
        ),
        (lambda file, path: None, FileNotFoundError, "other.pt2"),
    ],
    ids=["cut", "one bit", "empty", "not compiled", "newer", "another TensorRT", "missing"],
)
def test_load_gives_one_clear_error(make, error, cause, file, tmp_path):
    make(file, tmp_path / "other.pt2")
    with pytest.raises(error, match=cause):
        trtparity.load(tmp_path / "other.pt2")


def test_load_needs_a_gpu_among_the_targets(file, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="load only on a GPU"):
        trtparity.load(file)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(RuntimeError, match="device is 'cuda:1', but this process sees 1"):
        trtparity.load(file, device="cuda:1")
    monkeypatch.setattr(trtparity._host.builder.targets, "device_capability", lambda index: (8, 9))
    with pytest.raises(RuntimeError, match=r'built for compute capability 8\.6, 12\.0, .*gpu="8\.9"'):
        trtparity.load(file, device=0)


@pytest.mark.parametrize("name", ["old.pt2", "old.engine"])
def test_a_failed_save_leaves_the_file_as_it_was(name, tmp_path):
    (path := tmp_path / name).write_bytes(b"yesterday's")
    for model, error in [
        (lambda x: x + torch.rand_like(x), "FAILED"),
        (lambda x: (x + 1, "text"), "no engine"),
    ]:
        with pytest.raises(trtparity.BuildError, match=error):
            trtparity.save(model, (X,), path)
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], b"yesterday's")


def test_the_command_takes_targets_profiles_and_names(run, tmp_path):
    program = export(lambda x: (x.sum(1), x.cumsum(0)), (X,), ({0: Dim("rows", max=64)},))
    torch.export.save(program, model := tmp_path / "model.pt2")
    flags = [
        "--gpu",
        "8.6, 12.0",
        "--profile",
        "x = 2X3 : 4x3 : 9x3,",
        "--profile",
        "x=1x3:1x3:1x3",
        "--json",
    ]
    for wrong, cause in [
        (["-o", f"{tmp_path}/new/"], "Is a directory"),
        (["-o", ""], "-o is empty"),
        (["-o", tmp_path / "model.engine", "--html", f"{tmp_path}/new/"], "Is a directory"),
        (["-o", tmp_path / "model.engine", "--profile", "x=0x3:4x3:8x3"], "sizes start at 1"),
    ]:
        status, _, error = run("build", model, *wrong)
        assert (status, cause in error, [*tmp_path.iterdir()]) == (2, True, [model]), error
    status, out, _ = run(
        "build", model, "-o", tmp_path / "model.engine", *flags, "--output-names", "total,", " running"
    )
    report = trtparity.Report.from_json(out)
    assert (status, report.gpu, len(report.profiles)) == (0, "8.6, 12.0", 2)
    assert [(each.name, each.largest) for each in report.bindings] == [
        ("x", [9, 3]),
        ("total", []),
        ("running", []),
    ]
    assert run("build", model, "-o", tmp_path / "compiled.pt2", *flags)[0] == 0
    assert read_note(tmp_path / "compiled.pt2")["gpus"] == ["8.6", "12.0"]
    assert "already compiled" in run("check", tmp_path / "compiled.pt2")[2]


def by_size(self, x):
    return x + 1 if x.shape[0] == 1 else x * 3 if x.shape[0] % 4 == 0 else x - x.mean(0)


def test_what_export_assumed_of_the_sizes_is_shipped(saved):
    model, shapes = Stateful(by_size), ({0: Dim.DYNAMIC(max=12)},)
    _, module = saved(model, (torch.randn(10, 3),), dynamic_shapes=shapes)
    torch.testing.assert_close(module(x := torch.randn(2, 3)), model(x))
    for rows in (1, 8):
        with pytest.raises(ValueError, match=rf"x has the shape \[{rows}, 3\]"):
            module(torch.randn(rows, 3))


def test_a_bare_engine_refuses_those_sizes_itself(tmp_path, monkeypatch):
    engines, build = [], offline.Partition.build
    monkeypatch.setattr(offline.Partition, "build", lambda *args: engines.append(args[0]) or build(*args))
    model, shapes = Stateful(by_size), ({0: Dim.DYNAMIC},)
    report = trtparity.save(model, (torch.randn(10, 3),), tmp_path / "m.engine", dynamic_shapes=shapes)
    assert (report.bindings[0].smallest, report.bindings[0].largest) == ([2, 3], [4096, 3])
    assert any("axis 0 of x has no max, so the engines take up to 4,096" in each for each in report.notes)
    torch.testing.assert_close(engines[0](x := torch.randn(4095, 3)), model(x))
    with pytest.raises(trtparity.reference.EvaluationError, match=r"exported for .*x.shape\[0\] % 4"):
        engines[0](torch.randn(8, 3))


def test_an_axis_without_a_max_is_tried_at_the_engines(tmp_path):
    shapes = ({0: Dim.DYNAMIC},)
    report = trtparity.save(torch.sin, (torch.randn(4),), tmp_path / "m.pt2", dynamic_shapes=shapes)
    assert [[4096]] in [each.input_shapes for each in report.runs]


def test_the_shipped_program_has_eagers_values_where_stock_differs(saved):
    def step(self, t, x, query, mask):
        attended = torch.nn.functional.scaled_dot_product_attention(query, query, query, mask)
        return torch.sin(t * 0.1), x**0.5, attended

    t, x = torch.tensor([997.0, 1003.0]).half(), torch.tensor([-torch.inf, 4.0])
    args = t, x, torch.randn(1, 1, 2, 8).half(), torch.tensor([[-1e9, -1e9], [0, 0]])
    _, module = saved(model := Stateful(step), args)
    torch.testing.assert_close(module(*args), model(*args), atol=4e-3, rtol=4e-3, equal_nan=True)
