"""Models on a CUDA device. tests/targets has the same with fake tensors."""

import pytest
import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig

import trtparity
from tests.gpu.engines import SETTINGS, compiled, engines_in, on_gpu
from tests.plugin.models import BEYOND_FLOAT32, INT8, Positions, QuantizedLinear, assert_equal, qd
from tests.support import Function, export
from tests.weights.models import linear, quantized
from trtparity._host.engines import offline
from trtparity.testing import assert_parity

pytestmark = pytest.mark.gpu
AUTOCAST = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}


def assert_runs(model, *args, **options):
    assert assert_parity(model, args, **options).runner == "engine"


@pytest.mark.parametrize("config", [Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig])
def test_torchaos_subclasses_are_one_engine(config, torch_tensorrt):
    model, x = quantized(linear().cuda(), config()), torch.randn(32, 64, device="cuda")
    assert_runs(model, x)
    assert model[0].weight.is_cuda
    module = torch_tensorrt.dynamo.compile(export(model, (x,)), arg_inputs=[x], **SETTINGS)
    assert [name for name, _ in module.named_children()] == engines_in(module)
    torch.testing.assert_close(module(x), model(x), rtol=1e-2, atol=1e-2 * float(model(x).abs().max()))


def test_closures_and_a_hard_coded_device():
    offset = torch.randn(8, device="cuda")
    assert_runs(lambda x: (x + offset).cumsum(0) * torch.arange(8, device="cuda"), offset * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_attention_as_cuda_decomposes_it(dtype):
    layer = torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True).to("cuda", dtype).eval()
    assert_runs(layer, torch.randn(2, 16, 64, device="cuda", dtype=dtype), allow_fallback=True)


def test_a_cuda_model_takes_inputs_from_the_cpu_and_is_built_once(monkeypatch, torch_tensorrt):
    built, build = [], offline.build
    monkeypatch.setattr(offline, "build", lambda *args: built.append(args) or build(*args))
    monkeypatch.delattr(
        torch_tensorrt.dynamo.conversion._TRTInterpreter.TRTInterpreter, "_create_timing_cache"
    )
    assert_runs(on_gpu(QuantizedLinear()), torch.randn(4, 32))
    assert len(built) == 1


@pytest.mark.usefixtures("torch_tensorrt")
def test_offloading_to_the_cpu():
    model, x = QuantizedLinear(zero_point=3), torch.randn(4, 32)
    assert_equal(compiled(model, x, offload_module_to_cpu=True)(x.cuda()), model(x))
    assert_runs(on_gpu(model), x.cuda(), offload_module_to_cpu=True)


@pytest.mark.usefixtures("torch_tensorrt")
def test_a_0d_cpu_scale_on_cuda_data():
    scale, zero, x = torch.tensor(0.25), torch.tensor(3), torch.randn(4, 8)

    def model(x):
        codes = qd.quantize_per_tensor.tensor(x, scale, zero, *INT8)
        return qd.dequantize_per_tensor.tensor(codes, scale, zero, *INT8)

    assert_equal(compiled(Function(model), x)(x.cuda()), model(x))


@pytest.mark.usefixtures("torch_tensorrt")
def test_autocast_leaves_integers_and_codes_alone():
    ids, model, x = BEYOND_FLOAT32.long(), QuantizedLinear(), torch.randn(4, 32)
    assert_equal(compiled(Positions(), ids, **AUTOCAST)(ids.cuda()), Positions()(ids))
    torch.testing.assert_close(
        compiled(model, x, **AUTOCAST)(x.cuda()).cpu().float(), model(x), rtol=4e-3, atol=4e-3
    )


@pytest.mark.parametrize("format", ["uint8", "fp8"])
def test_narrow_codes_enter_and_leave_a_saved_module(format, torch_tensorrt, tmp_path):
    def model(codes):
        one = torch.ones(1, device=codes.device)
        return trtparity.quantize(trtparity.dequantize(codes, one), one * 2, format=format)

    codes, path = (
        trtparity.quantize(torch.arange(16.0), torch.ones(1), format=format),
        str(tmp_path / "model.ep"),
    )
    torch_tensorrt.save(module := compiled(Function(model), codes), path, arg_inputs=[codes.cuda()])
    for each in (module, torch_tensorrt.load(path).module()):
        assert_equal(each(codes.cuda()).view(torch.uint8), model(codes).view(torch.uint8))
