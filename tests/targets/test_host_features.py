"""Torch-TensorRT's builder configuration, mutable module, weight streaming, offloading and CUDA graphs."""

import functools
import io

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.call.plain import Stateful, assert_called_alike, assert_same, compiled
from tests.support import build, export
from trtparity._host import releases
from trtparity._host.builder import targets
from trtparity._host.engines import offline
from trtparity._host.loading import host, tensorrt, upstream
from trtparity._host.patches import cuda_graphs
from trtparity._host.patches.devices import keeping_tensors_on_the_cpu, showing_a_gpu
from trtparity.graph.devices import store_where_traced
from trtparity.testing import without_gpu

X = torch.arange(6.0).view(2, 3)
on_rtx = pytest.mark.skipif(not releases.is_rtx(), reason="standard TensorRT builds only for its own GPU")


def targets_of(config):
    return [config.get_compute_capability(at).name for at in range(config.num_compute_capabilities)]


@on_rtx
@pytest.mark.skipif(not releases.is_before(2, 15), reason="Torch-TensorRT sets the target itself")
def test_the_hosts_own_builder_configuration_has_the_target(monkeypatch):
    interpreter = build(lambda x: x + 1, (X,))[1]._interpreter
    with trtparity.enabled():
        monkeypatch.setattr(targets, "device_capability", lambda index: (7, 5))
        assert targets_of(interpreter._populate_trt_builder_config()) == ["SM75"]
        monkeypatch.setattr(targets, "device_capability", lambda index: (9, 0))
        monkeypatch.setattr(targets, "_builds_for_the_gpu_present", lambda target: True)
        assert targets_of(interpreter._populate_trt_builder_config()) == ["CURRENT"]
    monkeypatch.undo()
    targets.follow(interpreter.compilation_settings)


@on_rtx
def test_a_gpu_without_a_name_is_a_target_only_alone(monkeypatch):
    monkeypatch.setattr(targets, "device_capability", lambda index: (9, 0))
    assert targets.choose("9.0").capabilities == ((9, 0),)
    with pytest.raises(ValueError, match="pass it alone"):
        targets.choose(["8.6", "9.0"])


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(3, 3).requires_grad_(False), 2.0

    def forward(self, x):
        return self.linear(x.add_(1)) * self.scale


@pytest.fixture
def mutable(monkeypatch):
    """A refittable engine needs a GPU, so these are not. Each refit then fails, and compiles again."""
    module = upstream("dynamo.runtime._MutableTorchTensorRTModule:")
    steps, compile = [], module.dynamo_compile

    def compile_immutable(*args, **settings):
        steps.append("compile")
        return compile(*args, **settings | {"immutable_weights": True})

    def refit(*_, **__):
        steps.append("refit")
        raise RuntimeError("these engines are not refittable")

    monkeypatch.setattr(module, "dynamo_compile", compile_immutable)
    monkeypatch.setattr(module, "refit_module_weights", refit)
    with trtparity.enabled(), without_gpu():
        yield functools.partial(host().MutableTorchTensorRTModule, min_block_size=1, strict=False), steps


def test_a_mutable_module_follows_its_model(mutable):
    make, steps = mutable
    module = make(model := Scaled().eval())

    def steps_of_a_call():
        steps.clear()
        torch.testing.assert_close(module(given := X.clone()), model(X.clone()), rtol=1e-6, atol=1e-6)
        return given, list(steps)

    first, taken = steps_of_a_call()
    assert taken == ["compile"]
    assert module.linear.weight is not None  # Torch-TensorRT takes this read for a possible change
    assert steps_of_a_call()[1] == []
    assert_same(first, X + 1)
    module.linear.bias = torch.nn.Parameter(model.linear.bias + 1e-4, requires_grad=False)
    assert steps_of_a_call()[1] == ["refit", "compile"]
    module.scale = 3.0
    assert steps_of_a_call()[1] == ["compile"]


def test_a_mutable_module_refuses_a_model_that_writes_its_state(mutable):
    with pytest.raises(ValueError, match=r"writes to a, and MutableTorchTensorRTModule would lose"):
        mutable[0](Stateful(lambda self, x: self.a.add_(x[0]) * 2).eval())(X)


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no module without a loaded engine")
def test_streamed_and_offloaded_weights_keep_the_call():
    def step(self, x, k):
        self.a += x[0]
        return self.inner(x) * k + self.a, self.b * 2

    model, shapes = Stateful(step), (None, Dim.DYNAMIC)
    with trtparity.enabled(), keeping_tensors_on_the_cpu(), torch.no_grad():
        with offline.building_partitions(keep_engines=True) as partitions:
            settings = {"enable_weight_streaming": True, "offload_module_to_cpu": True, "min_block_size": 1}
            module = host().dynamo.compile(export(model, (X, 2), shapes), arg_inputs=[X, 2], **settings)
            (partition,) = partitions
            config = partition._interpreter._populate_trt_builder_config()
        assert config.get_flag(tensorrt().BuilderFlag.WEIGHT_STREAMING)
        assert_called_alike(module, model, (X, 3))
        with showing_a_gpu((12, 0)):
            setattr(module, partition.name, engine := partition.as_runtime_module())
            assert engine.settings.enable_weight_streaming
            torch.save(module, io.BytesIO())  # as `MutableTorchTensorRTModule.save` does


def test_a_constant_result_returns_to_its_device():
    module = torch.fx.symbolic_trace(Stateful(lambda self, x: (x + 1, self.b)))
    (constant,) = module.graph.find_nodes(op="get_attr")
    constant.meta["val"] = torch.empty(3, device="meta")  # as if traced there, and then offloaded
    store_where_traced(module)
    assert module(X)[1].is_meta


@pytest.mark.skipif(releases.is_before(2, 13), reason="older releases have no strategy")
def test_cuda_graphs_are_asked_of_rtx_and_never_freeze_an_integer(monkeypatch, caplog):
    module = compiled(Stateful(lambda self, x, k: x * k), (X, 2), dynamic_shapes=(None, Dim.DYNAMIC))
    runtime = host().runtime
    if releases.is_rtx():
        with trtparity.enabled(), (manager := runtime.enable_cudagraphs(module)):
            assert manager._cuda_graph_strategy == "whole_graph_capture"
            assert runtime.get_cudagraphs_mode()
    monkeypatch.setattr(cuda_graphs, "is_rtx", lambda: False)
    with trtparity.enabled(), runtime.enable_cudagraphs(module):
        assert not runtime.get_cudagraphs_mode()
    assert "would freeze" in caplog.text
