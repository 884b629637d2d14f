"""Torch-TensorRT's exporters, its bare engines and its CUDA graphs keep the call, or say why not."""

import io

import pytest
import torch
from torch.nn.functional import one_hot

import trtparity
from tests.call.plain import Stateful, assert_called_alike, assert_same, compiled
from tests.call.test_call import CASES, X, shift
from tests.support import export
from trtparity._host import releases
from trtparity._host.loading import host, upstream
from trtparity.testing import without_gpu

IN_PYTORCH = {"min_block_size": 99}  # no exporter takes the evaluator
CACHE, NEW = torch.zeros(1, 2, 8, 4), torch.ones(1, 2, 1, 4)


@pytest.mark.skipif(releases.is_before(2, 14), reason="older PyTorch exports no write to a parameter")
@pytest.mark.parametrize("retrace", [True, False])
@pytest.mark.parametrize("name", ["swap", "parameter", "returned state"])
def test_a_saved_module_still_writes(name, retrace, tmp_path):
    step, args, _ = CASES[name]
    module = compiled(model := Stateful(step), args, **IN_PYTORCH)
    with trtparity.enabled(), without_gpu():
        host().save(module, str(tmp_path / "model.ep"), arg_inputs=[X.clone()], retrace=retrace)
    loaded, ours, eagers = torch.export.load(tmp_path / "model.ep").module(), X.clone(), X.clone()
    with torch.no_grad():
        for _ in range(3):
            assert_same((loaded(ours), ours), (model(eagers), eagers))


@pytest.mark.parametrize("retrace", [True, False])
def test_a_saved_module_still_asserts(retrace, tmp_path):
    args = X, torch.tensor([1])
    module = compiled(model := Stateful(lambda self, x, at: one_hot(at, 2)[0] + x.T), args, **IN_PYTORCH)
    with trtparity.enabled(), without_gpu():
        host().save(module, str(tmp_path / "model.ep"), arg_inputs=args, retrace=retrace)
    loaded = torch.export.load(tmp_path / "model.ep").module()
    assert_same(loaded(*args), model(*args))
    with pytest.raises(RuntimeError, match="an index of one_hot is out of range"):
        loaded(X, torch.tensor([2]))


def test_its_own_exporter_takes_what_is_no_tensor():
    def step(self, given, k):
        return {"y": self.a.add_(given["x"][0]) * k, "rest": [None, 3, torch.ones(2)]}

    args = ({"x": X}, 2)
    module = compiled(model := Stateful(step), args, **IN_PYTORCH)
    with trtparity.enabled():
        program = upstream("dynamo._exporter:create_trt_exp_program")(
            upstream("dynamo._exporter:transform")(module)
        )
    assert list(program.graph_signature.buffers_to_mutate.values()) == ["a"]
    torch.export.save(program, file := io.BytesIO())
    assert_called_alike(torch.export.load(io.BytesIO(file.getvalue())).module(), model, args)


def bare_engine(model, args, **settings):
    with trtparity.enabled(), without_gpu():
        convert = host().dynamo.convert_exported_program_to_serialized_trt_engine
        return convert(export(model, args), arg_inputs=list(args), **settings)


def test_a_bare_engine_drops_no_write():
    with pytest.raises(RuntimeError, match=r"writes to a, b, x, which an engine alone does not"):
        bare_engine(Stateful(shift), (X.clone(),))


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
def test_a_bare_engine_takes_a_cache_in_a_buffer_only_on_request(monkeypatch):
    def step(self, new):
        torch._assert_async(new.sum() > 0)
        self.cache[:, :, 2:3] = new
        return self.cache.sum(2)

    class Converted(Exception):
        pass

    def stop_before_the_gpu(interpreter):
        interpreter._construct_trt_network_def()
        outputs = interpreter.ctx.net.num_outputs  # the sum and the cache, and no flag
        raise Converted(interpreter._input_names, [*interpreter._aliased_io.values()], outputs)

    model = Stateful(step)
    model.register_buffer("cache", CACHE.clone())
    with pytest.raises(RuntimeError, match="writes to cache; pass lift_mutable_buffers=True"):
        bare_engine(model, (NEW,))
    monkeypatch.setattr(
        upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter"), "run", stop_before_the_gpu
    )
    with pytest.raises(RuntimeError) as caught:
        bare_engine(model, (NEW,), lift_mutable_buffers=True)
    assert caught.value.__cause__.args == (["new", "buf_cache"], [("buf_cache", "kv_cache_update")], 2)


@pytest.mark.parametrize(
    ("step", "args", "cause"),
    [
        (shift, (X,), "writes to its inputs or state"),
        (lambda self, x: {"y": x * 2 + 1}, (X,), "returns more than a sequence of tensors"),
        (lambda self, x, k: x * k + 1, (X, 2), "needs guards"),
    ],
)
def test_one_cuda_graph_would_lose_the_call_so_each_engine_gets_its_own(step, args, cause, caplog):
    module = compiled(model := Stateful(step), args, torch_executed_ops={"torch.ops.aten.add.Tensor"})
    with trtparity.enabled(), host().runtime.enable_cudagraphs(module) as graphed:
        assert host().runtime.get_cudagraphs_mode()
        assert_called_alike(graphed, model, args)
    assert cause in caplog.text


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
@pytest.mark.parametrize("settings", [{}, {"torch_executed_ops": {"torch.ops.aten.add.Tensor"}}], ids=len)
def test_a_cache_that_an_engine_updates_in_place_may_be_strided_or_returned(settings):
    def step(self, cache, new):
        kept = cache.slice_scatter(new.mul_(2), 2, 2, 3)
        cache.copy_(kept)
        return (kept.sum(2) + 1) * 2, kept

    module = compiled(model := Stateful(step), (CACHE, NEW), **settings)
    assert module._run_on_acc_0.aliased_io
    for cache in (CACHE, torch.zeros(1, 8, 2, 4).transpose(1, 2)):
        assert_called_alike(module, model, (cache, NEW))


@pytest.mark.skipif(releases.is_before(2, 15), reason="older releases have no such setting")
def test_the_weights_outlive_the_build():
    report = trtparity.check(
        model := torch.nn.Linear(3, 3), (X,), min_block_size=1, release_weights_after_build=True
    )
    assert report.ok
    assert model(X).isfinite().all()
