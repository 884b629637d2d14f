"""What was read from Torch-TensorRT's source, and only its real runtime can confirm."""

import copy

import pytest
import torch
from torch.export import Dim

from tests.call.plain import Stateful
from tests.gpu.engines import SETTINGS, compiled, on_gpu
from tests.targets.test_host_features import Scaled
from tests.targets.test_misbuilt_forms import Detr

pytestmark = pytest.mark.gpu
X = torch.arange(6.0).view(2, 3)


def to_gpu(args):
    return tuple(each.cuda() if torch.is_tensor(each) else each for each in args)


def compiled_for(torch_tensorrt, model, args, shapes=None, **settings):
    program = torch.export.export(on_gpu(model), to_gpu(args), dynamic_shapes=shapes)
    return torch_tensorrt.dynamo.compile(program, arg_inputs=list(to_gpu(args)), **SETTINGS, **settings)


def assert_equals_eager(module, model, args, **tolerances):
    given, eagers = to_gpu(args), copy.deepcopy(args)
    got, wanted = module(*given), model(*eagers)
    torch.testing.assert_close((got, given), (wanted, eagers), check_device=False, **tolerances)


@pytest.mark.parametrize("graphed", [False, True])
def test_integers_as_values_and_as_positions(graphed, torch_tensorrt):
    def step(self, cache, new, at, k):
        cache[:, :, at : at + 1] = new * k
        return cache.sum(2)

    model, tensors = Stateful(step), (torch.zeros(1, 2, 8, 4), torch.ones(1, 2, 1, 4))
    module = compiled_for(torch_tensorrt, model, (*tensors, 2, 3), (None, None, Dim.DYNAMIC, Dim.DYNAMIC))
    if not graphed:
        assert_equals_eager(module, model, (*tensors, 5, 10**6))
        return
    with torch_tensorrt.runtime.enable_cudagraphs(module) as module:
        for at in (2, 5, 6):
            assert_equals_eager(module, model, (*tensors, at, at + 1))


def test_an_empty_output_leaves_the_others_written(torch_tensorrt):
    module = compiled_for(
        torch_tensorrt, Stateful(lambda self, x: (x[1:] * 2, x.sum(0))), (X.repeat(2, 1),), ({0: Dim.AUTO},)
    )
    (engine,) = (each for name, each in module.named_children() if "_run_on_acc" in name)
    torch.testing.assert_close(engine(X[:1].cuda()), (X[:0], X[0]), check_device=False)


def test_a_cache_beside_a_size_that_depends_on_data(torch_tensorrt):
    def step(self, cache, new):
        cache[:, :, 2:3] = new
        return (cache.sum(2) > 0).nonzero()

    model, args = Stateful(step), (torch.zeros(1, 2, 8, 4), torch.randn(1, 2, 1, 4))
    assert_equals_eager(compiled_for(torch_tensorrt, model, args), model, args)


@pytest.mark.parametrize("heads", [1, 8])
@pytest.mark.parametrize("by_matmuls", [False, True])
def test_sequence_first_attention_in_fp16(heads, by_matmuls, torch_tensorrt):
    model, args = Detr(heads, by_matmuls).half().eval(), tuple(torch.randn(2, 100, 3, 16 * heads).half() / 2)
    assert_equals_eager(compiled_for(torch_tensorrt, model, args), model, args, rtol=0, atol=1e-2)


def test_the_other_forms_that_the_builder_gets_wrong(torch_tensorrt):
    def step(self, x, flag):
        return (x > 2) & False, (x > 2) | True, (x > 2) & flag, x[:, :1].softmax(1) @ x[:1]

    model, args = Stateful(step), (X, torch.tensor(True))
    assert_equals_eager(compiled_for(torch_tensorrt, model, args), model, args)


def test_a_mutable_module_refits_and_compiles_again(torch_tensorrt):
    module = torch_tensorrt.MutableTorchTensorRTModule(on_gpu(model := Scaled().eval()), **SETTINGS)
    assert_equals_eager(module, model, (X,))
    first = module.gm
    module.load_state_dict((model := Scaled().eval()).state_dict())
    assert_equals_eager(module, model, (X,))
    assert module.gm is first
    module.scale = model.scale = 3.0
    assert_equals_eager(module, model, (X,))


def test_weights_are_streamed(torch_tensorrt):
    model, x = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))), torch.randn(4, 1024)
    module = compiled(model, x, enable_weight_streaming=True)
    with torch_tensorrt.runtime.weight_streaming(module) as streaming:
        streaming.device_budget = streaming.total_device_budget // 2
        assert_equals_eager(module, model, (x,), rtol=1e-4, atol=1e-4)


def test_state_and_constant_results_stay_on_the_gpu_after_offloading(torch_tensorrt):
    model = Stateful(lambda self, x: (self.a.add_(self.inner(x)[0]) * 2, self.b * 2))
    module = compiled(model, X, offload_module_to_cpu=True)
    got = module(X.cuda())
    assert all(each.is_cuda for each in got)
    torch.testing.assert_close(got, model(X), check_device=False)
