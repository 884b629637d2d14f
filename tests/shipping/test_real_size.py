"""What a large model needs, on small ones: no check, no copy of the weights, progress, and an early word."""

import gc
import io
import json
import resource
import time

import pytest
import torch
from torch.export import Dim

import trtparity
from benchmarks import checkpoint_writers
from trtparity import progress, reference
from trtparity._host.builder import host_memory
from trtparity._host.engines import offline
from trtparity._host.loading import host
from trtparity.cli import main
from trtparity.testing import without_gpu

X = torch.randn(4, 64)


class Counted(torch.nn.Linear):
    calls = 0
    """On real tensors."""

    def __init__(self):
        super().__init__(64, 64)

    def forward(self, x):
        Counted.calls += not torch.compiler.is_exporting()
        return super().forward(x).relu()


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(Counted, "calls", 0)
    return Counted().eval()


def test_without_the_check_no_run_is_made_and_the_report_says_so(model, tmp_path, monkeypatch):
    networks, run = [], reference.Evaluator.run

    def noting(self, *args, **kwargs):
        networks.append(self._network)
        return run(self, *args, **kwargs)

    built, build = [], offline.build
    monkeypatch.setattr(reference.Evaluator, "run", noting)
    monkeypatch.setattr(offline, "build", lambda *args: built.append(args[1]) or build(*args))
    shapes = ({0: Dim("rows", min=2)},)
    report = trtparity.save(model, (X,), tmp_path / "m.engine", dynamic_shapes=shapes, check=False)
    assert (report.ok, report.compared, report.runs, Counted.calls) == (True, "nothing", [], 0)
    assert str(report).startswith("NOT CHECKED: built, but nothing was compared")
    assert not any(each is built[0] for each in networks)
    assert "the engines take up to 4,096" in report.notes[-1]
    assert (tmp_path / "m.engine").stat().st_size == report.engine_bytes


def test_no_check_on_the_command_line(model, tmp_path, capsys):
    torch.export.save(torch.export.export(model, (X,)), source := tmp_path / "model.pt2")
    assert main(["build", str(source), "-o", str(tmp_path / "m.engine"), "--no-check", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["compared"] == "nothing"


def test_without_the_check_hidden_state_is_still_refused():
    class Stepping(torch.nn.Module):
        step = 0

        def forward(self, x):
            self.step += 1
            return x * self.step

    with pytest.raises(trtparity.BuildError, match="changes step"):
        trtparity.build(Stepping(), (X,), check=False)


@pytest.mark.parametrize("disk", ["free", "full"])
def test_a_large_engine_goes_through_a_file_if_there_is_room(model, disk, monkeypatch):
    monkeypatch.setattr(host_memory, "LARGE", 0)
    engines, build, limits = [], offline.build, resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_that_disk(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if disk == "full" else limits)
        try:
            engines.append((built := build(*args)).engine)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return built

    monkeypatch.setattr(offline, "build", on_that_disk)
    engine = trtparity.build(model, (X,))
    assert isinstance(engines[0], memoryview) == (disk == "free")
    assert len(engine) == engines[0].nbytes > model.weight.nbytes


def machine(folder, monkeypatch, cgroup, limit_file, limit):
    """Of 8 GB, where this process holds 1 GB."""
    files = {
        "proc/meminfo": "MemTotal: 8000000 kB\nMemAvailable: 1 kB\nSwapTotal: 0 kB",
        "proc/self/status": "Name:\tpython\nRssAnon:\t 1000000 kB\nVmSwap:\t 0 kB",
        "proc/self/cgroup": cgroup,
        f"sys/fs/cgroup/{limit_file}": f"{limit}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(host_memory, "ROOT", folder)


@pytest.mark.parametrize(
    ("cgroup", "file", "limit", "fitting"),
    [
        ("0::/", "memory.max", "max", 7.1e9),
        ("0::/jobs/one", "jobs/memory.max", 3 * 10**9, 1.9e9),
        ("4:memory:/docker/1f\n3:cpu:/\n0::/", "memory/memory.limit_in_bytes", 2 * 10**9, 0.9e9),
    ],
)
def test_the_limit_is_the_machines_or_a_control_groups(cgroup, file, limit, fitting, tmp_path, monkeypatch):
    machine(tmp_path, monkeypatch, cgroup, file, limit)
    assert host_memory.shortage(fitting) is None
    assert "already holds 1.0 GB" in host_memory.shortage(fitting + 1e8)


def test_a_model_that_cannot_fit_is_told_first_and_one_that_fits_in_parts_is_built(
    model, tmp_path, monkeypatch, caplog
):
    machine(tmp_path, monkeypatch, "0::/", "memory.max", 1024 * 10**6 + 3 * model.weight.nbytes // 2)
    monkeypatch.setattr(host_memory, "LARGE", 0)
    twice = torch.nn.Sequential(model, torch.nn.Sigmoid(), Counted()).eval()
    with pytest.raises(trtparity.BuildError, match="use a machine with more memory"):
        trtparity.build(twice, (X,))
    assert "too large for one engine" in caplog.text
    assert Counted.calls == 0
    report = trtparity.check(
        twice, (X,), min_block_size=1, torch_executed_ops={"torch.ops.aten.sigmoid.default"}
    )
    assert (report.ok, report.engines, report.compared) == (True, 2, "outputs")


def test_a_long_stage_says_how_far_it_is(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.shown_on(stream := io.StringIO(), always=True), progress.part("nodes", 8) as part:
        progress.stage("comparing")
        part.done, deadline = 3, time.monotonic() + 30
        while "3/8" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.1)
    assert "[trtparity] comparing: nodes 3/8 [" in stream.getvalue()


def memories():
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.is_cpu and each.layout == torch.strided)
    return {each.data_ptr(): each.nbytes() for each in storages}


class TwoLayers(torch.nn.Sequential):
    def __init__(self, layout):
        layers = [torch.nn.Linear(512, 512, bias=False).half() for _ in range(2)]
        if layout:
            layers = [checkpoint_writers.PackedLinear(each, layout, torch.arange(512)) for each in layers]
        super().__init__(layers[0], torch.nn.ReLU(), layers[1])


@pytest.mark.parametrize(("layout", "bytes_per_weight"), [(None, 0.05), ("gptq", 0.65), ("awq", 0.65)])
def test_the_builder_starts_beside_no_copy_but_repacked_codes(layout, bytes_per_weight, monkeypatch):
    x, added, build = torch.randn(16, 512).half(), [], offline.build
    program = torch.export.export(TwoLayers(layout), (x,))

    def noting(*args):
        added.append(sum(size for address, size in memories().items() if address not in before))
        return build(*args)

    monkeypatch.setattr(offline, "build", noting)
    before = memories()
    with without_gpu(), trtparity.enabled():
        host().dynamo.compile(program, arg_inputs=[x], min_block_size=1)
    assert len(added) == 1
    assert added[0] <= bytes_per_weight * 2 * 512**2


def test_a_caches_position_moves_by_a_size_in_the_engine():
    class Moving(torch.nn.Module):
        def forward(self, x, position):
            return x * 2, position + x.shape[0], x.shape[0] - position, position > x.shape[0]

    args = X, torch.tensor(2**31 + 5)
    program = torch.export.export(Moving(), args, dynamic_shapes=({0: Dim("rows", max=9)}, None))
    with without_gpu(), trtparity.enabled():
        compiled = host().dynamo.compile(program, arg_inputs=list(args), require_full_compilation=True)
    torch.testing.assert_close(compiled(*args), Moving()(*args), rtol=0, atol=0)
