"""What `build` and `save` give, in TensorRT's own runtime and through `load`."""

import copy
import lzma
import subprocess
import sys

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_map_only

import trtparity
from benchmarks import caches
from examples.run_engine import Engine
from tests.call.plain import Stateful, assert_called_alike, assert_same
from tests.call.test_call import CASES
from tests.plugin.models import BEYOND_FLOAT32, MODELS, Positions, assert_equal
from tests.shipping import format_1
from tests.shipping.reading import engines_in, read_note
from tests.support import export
from trtparity._host import releases
from trtparity._host.loading import host
from trtparity.cli import main

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_equals_eager_at_every_size(name):
    model, x = MODELS[name]()
    engine = Engine(trtparity.build(model, (x,), dynamic_shapes=({0: Dim("rows", max=4)},)))
    for rows in (1, 3, 4):
        assert_equal(engine(x=x[:rows])["output0"], model(x[:rows]))


def test_outputs_have_the_models_order_and_uint8_its_own_type():
    def model(x):
        first, second = x.cumsum(0), x.cumsum(0, dtype=torch.uint8)
        return second, first

    x = torch.tensor([200, 100, 7], dtype=torch.uint8)
    outputs = Engine(trtparity.build(model, (x,)))(x=x)
    for index, wanted in enumerate(model(x)):
        assert_equal(outputs[f"output{index}"], wanted)


def test_the_example_runs_the_commands_file(tmp_path):
    torch.export.save(export(Positions(), (BEYOND_FLOAT32,)), tmp_path / "model.pt2")
    assert main(["build", str(tmp_path / "model.pt2"), "-o", str(tmp_path / "model.engine")]) == 0
    command = [sys.executable, "-m", "examples.run_engine", tmp_path / "model.engine"]
    assert (
        "output0: torch.int64 (6,)"
        in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


def test_the_example_keeps_a_cache_and_its_position():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(1, 1, 8, 4))
            self.register_buffer("position", torch.tensor([0]))

        def forward(self, new):
            return self.cache.index_copy_(2, self.position.add_(1), new).sum(2)

    engine = Engine(trtparity.build(model := Counting(), (torch.ones(1, 1, 1, 4),), output_names=["total"]))
    for new in torch.randint(9, (7, 1, 1, 1, 4)).float():
        assert_equal(engine(new=new)["total"], model(new))


def test_the_example_takes_sizes_and_chooses_the_profile():
    def model(x, rows):
        return x[:rows].cumsum(0)

    x, shapes = torch.arange(27).view(9, 3), ({0: Dim("rows", max=9)}, Dim.DYNAMIC)
    profiles = [{"x": ((2, 3), (4, 3), (5, 3))}, {"x": ((6, 3), (9, 3), (9, 3))}]
    engine = Engine(
        trtparity.build(model, (x[:4], 2), dynamic_shapes=shapes, profiles=profiles, sizes="given")
    )
    for given in (x[:4], x, x[:3]):
        assert_equal(engine(x=given, rows=2)["output0"], model(given, 2))


@pytest.mark.parametrize("name", ["buffers and dicts", "swap", "keywords", "dataclass"])
def test_a_loaded_program_keeps_the_call(name, tmp_path):
    step, args, kwargs = CASES[name]
    settings = {"torch_executed_ops": {"torch.ops.aten.mul.Tensor"}}
    trtparity.save(model := Stateful(step), args, tmp_path / "model.pt2", kwargs=kwargs, **settings)
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cuda, (args, kwargs))
    assert_called_alike(trtparity.load(tmp_path / "model.pt2"), model.cuda(), args, kwargs)


@torch.no_grad()
def test_a_loaded_chat_model_reads_a_prompt_and_decodes(tmp_path):
    model, tokens = caches.from_transformers(1, 32, hidden=256), Dim("tokens", min=1, max=16)
    given = {"input_ids": torch.tensor([[3, 5, 7]]), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    program = torch.export.export(copy.deepcopy(model), (), given, dynamic_shapes=shapes, strict=True)
    profiles = [{"input_ids": ((1, 2), (1, 8), (1, 16))}, {"input_ids": ((1, 1),) * 3}]
    trtparity.save(program, (), tmp_path / "chat.pt2", kwargs=given, profiles=profiles)
    chat = trtparity.load(tmp_path / "chat.pt2")
    for step in range(3, 32):
        logits = chat(**{name: each.cuda() for name, each in given.items()})
        torch.testing.assert_close(logits.cpu(), model(**given), atol=1e-2, rtol=1e-2)
        given = {"input_ids": torch.tensor([[step]]), "cache_position": torch.tensor([step])}


def saved_for_this_gpu(path):
    trtparity.save(format_1.Model(), format_1.ARGS, path, **{**format_1.OPTIONS, "gpu": None})
    return path


def assert_runs_as_the_model(module, device="cuda"):
    model = format_1.Model().to(device)
    for rows, k in ((2, 5), (2, 5), (6, 2)):
        assert_same(module(x := torch.randint(9, (rows, 3), device=device).float(), k), model(x, k))


def test_a_file_of_format_1_runs(tmp_path):
    (path := tmp_path / "old.pt2").write_bytes(lzma.decompress(format_1.STORED.read_bytes()))
    note, present = read_note(path), "{}.{}".format(*torch.cuda.get_device_capability())
    if present not in note["gpus"] or not releases.versions().items() <= note["versions"].items():
        pytest.skip("the file was built for other GPUs or versions")
    assert_runs_as_the_model(trtparity.load(path))


@pytest.mark.skipif(not releases.is_rtx(), reason="only TensorRT-RTX compiles kernels at run time")
def test_a_loaded_program_fills_the_runtime_cache(tmp_path):
    module = trtparity.load(saved_for_this_gpu(tmp_path / "model.pt2"))
    assert all(each.runtime_settings.runtime_cache is not None for each in engines_in(module).values())
    with host().runtime.runtime_cache(module, cache := tmp_path / "kernels.bin"):
        assert_runs_as_the_model(module)
    assert cache.stat().st_size


def test_a_loaded_program_runs_under_cuda_graphs(tmp_path):
    step, args, _ = CASES["swap"]
    trtparity.save(model := Stateful(step), args, tmp_path / "model.pt2")
    module, strategy = (
        trtparity.load(tmp_path / "model.pt2"),
        "whole_graph_capture" if releases.is_rtx() else None,
    )
    with host().runtime.enable_cudagraphs(module, cuda_graph_strategy=strategy) as graphed:
        assert host().runtime.get_cudagraphs_mode()
        if strategy:
            assert {x.runtime_settings.cuda_graph_strategy for x in engines_in(module).values()} == {strategy}
        assert_called_alike(graphed, model.cuda(), tree_map_only(torch.Tensor, torch.Tensor.cuda, args))


def test_a_loaded_program_takes_the_profile_that_is_chosen(tmp_path):
    x, shapes = torch.arange(27.0).view(9, 3), ({0: Dim("rows", max=9)},)
    profiles = [{"x": ((2, 3), (4, 3), (5, 3))}, {"x": ((4, 3), (9, 3), (9, 3))}]
    path = tmp_path / "model.pt2"
    trtparity.save(lambda x: x.cumsum(0), (x[:4],), path, dynamic_shapes=shapes, profiles=profiles)
    (engine,) = engines_in(module := trtparity.load(path)).values()
    for rows, profile in ((9, 1), (2, 0)):
        assert_equal(module(x[:rows].cuda()), x[:rows].cumsum(0))
        assert engine.get_optimization_profile_state() == (True, profile)
    with host().runtime.optimization_profile(module, 1):
        assert_equal(module(x[:4].cuda()), x[:4].cumsum(0))
        assert engine.get_optimization_profile_state() == (False, 1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs a second GPU")
def test_a_program_runs_on_the_gpu_that_it_was_loaded_on(tmp_path):
    with torch.cuda.device(1):
        path = saved_for_this_gpu(tmp_path / "model.pt2")
    module = trtparity.load(path, device=1)
    assert_runs_as_the_model(module, "cuda:1")
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="loaded on cuda:1"):
        module(torch.ones(2, 3, device="cuda:0"), 2)
