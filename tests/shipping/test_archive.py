"""The file itself: its two formats, where it loads, and writes that fail."""

import base64
import io
import lzma
import signal
import zipfile
from contextlib import contextmanager

import pytest
import torch
from torch.fx.graph_module import _loader

import trtparity
from tests.call.plain import assert_same
from tests.shipping import format_1
from tests.shipping.reading import engines_in, read_module, read_note
from trtparity._host import releases
from trtparity._host.engines import programs
from trtparity._host.loading import host
from trtparity.shipping import archive
from trtparity.shipping.programs import require_platform

pytestmark = pytest.mark.skipif(releases.is_before(2, 14), reason="older releases save only loaded engines")

X = torch.ones(2, 256)


def test_an_engine_is_an_entry_and_no_source_code_holds_it(built, tmp_path):
    known = set(_loader.eval_cache)
    trtparity.save(torch.nn.Linear(256, 256), (X,), path := tmp_path / "model.pt2")
    engine = bytes(built["_run_on_acc_0"].engine)
    with zipfile.ZipFile(path) as entries:
        assert entries.read("archive/data/engines/_run_on_acc_0") == engine
    assert read_note(path)["format_version"] == 2
    assert path.stat().st_size < len(engine) + 20_000
    read_module(path)
    assert sum(len(code) for key, code in _loader.eval_cache.items() if key not in known) < len(engine) / 4
    assert len(programs.engines_of(torch.export.load(path).graph)) == 1  # PyTorch alone still reads it

    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "less.pt2", "w") as less:
        for name in source.namelist()[:-1]:
            less.writestr(name, source.read(name))
    with pytest.raises(ValueError, match=r"is damaged .*_run_on_acc_0"):
        read_module(tmp_path / "less.pt2")


@pytest.mark.skipif(not releases.is_before(2, 15), reason="the file was written with Torch-TensorRT 2.14")
def test_a_file_of_format_1_still_loads(built, tmp_path):
    (path := tmp_path / "old.pt2").write_bytes(lzma.decompress(format_1.STORED.read_bytes()))
    assert read_note(path)["format_version"] == 1
    module, graph = read_module(path), zipfile.ZipFile(path).read("archive/models/model.json")
    # Only a GPU runs the stored engines, so the stand-ins come from the same model, built now.
    trtparity.save(model := format_1.Model(), format_1.ARGS, tmp_path / "new.pt2", **format_1.OPTIONS)
    engines = engines_in(module)
    assert len(engines) == 2
    for name, engine in engines.items():
        assert b'"' + base64.b64encode(engine.serialized_engine) + b'"' in graph
        setattr(module, name, built[name])
    for rows, k in ((2, 5), (6, 2)):
        assert_same(module(x := torch.randn(rows, 3), k), model(x, k))
    with pytest.raises(ValueError, match=r"x has the shape \[3, 3\]"):
        module(torch.randn(3, 3), 2)


def test_torch_tensorrts_controls_find_the_engines_on_the_gpu_that_was_named(tmp_path):
    trtparity.save(format_1.Model(), format_1.ARGS, path := tmp_path / "model.pt2", **format_1.OPTIONS)
    engines = list(engines_in(module := read_module(path, gpu=1)).values())
    assert len(engines) == 2
    assert module.eval() is module
    assert host().runtime._optimization_profile._collect_trt_modules(module) == engines
    for engine in engines:
        assert (engine.target_device, engine.settings.device.gpu_id) == (torch.device("cuda", 1), 1)
        assert engine.runtime_settings == host().runtime.RuntimeSettings()  # which names a runtime cache
    with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError, match="loaded on cuda:1"):
        engines[0](torch.empty(4, 3, device="cuda:0"), 3)


def test_each_step_that_needs_a_gpu_enters_the_one_that_was_named(tmp_path, monkeypatch):
    def enter(device):
        raise LookupError(f"entered {device}")

    trtparity.save(torch.sin, (X,), path := tmp_path / "model.pt2")
    module = read_module(path, gpu=1)
    monkeypatch.setattr(torch.cuda, "device", enter)
    for step in (
        lambda: programs.load_engines(module),
        lambda: host().runtime.optimization_profile(module, 0).__enter__(),
        lambda: module(X),
    ):
        with pytest.raises(LookupError, match="entered cuda:1"):
            step()


@pytest.mark.skipif(
    not releases.is_rtx(), reason="standard TensorRT builds only for the platform that it is on"
)
def test_an_rtx_file_is_portable_between_linux_and_windows_only(tmp_path):
    windows = host().Platform.WIN_X86_64
    with pytest.MonkeyPatch.context() as there:
        there.setattr(host().Platform, "current_platform", lambda: windows)
        trtparity.save(torch.sin, (X,), path := tmp_path / "model.pt2")
    with archive.reading(path) as saved:
        platform = programs.platform_of(saved.program())
    assert platform == "windows_x86_64"
    require_platform(path, platform, "linux_x86_64")
    assert str(read_module(path)._run_on_acc_0.target_platform) == programs.current_platform()
    with pytest.raises(RuntimeError, match=r"built for windows_x86_64, .* on linux_aarch64"):
        require_platform(path, platform, "linux_aarch64")


def test_an_output_name_that_the_runtime_would_split_is_refused(tmp_path):
    with pytest.raises(trtparity.BuildError, match="splits the output name 'top5%'"):
        trtparity.save(torch.sin, (X,), tmp_path / "model.pt2", output_names=["top5%"])


@contextmanager
def full_disk(room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", ["old.pt2", "old.engine"])
def test_a_full_disk_is_an_error_and_leaves_the_old_file(name, tmp_path):
    (path := tmp_path / name).write_bytes(b"yesterday's")
    with pytest.raises(OSError, match=f"File too large: .*{name}"), full_disk(100_000):
        trtparity.save(torch.nn.Linear(256, 256), (X,), path)
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], b"yesterday's")


@pytest.mark.parametrize("room", [0, 3000, 20_000])
def test_ctrl_c_at_any_point_of_the_write_is_an_interrupt(room):
    class Interrupted(io.BytesIO):
        def write(self, data):
            if self.tell() <= room < self.tell() + len(data):
                signal.default_int_handler(signal.SIGINT, None)
            return super().write(data)

    program = archive.serialized(torch.export.export(torch.nn.ReLU(), (X,)), {})
    with pytest.raises(KeyboardInterrupt):
        archive.write(Interrupted(), program, {"engine": bytes(30_000)})
