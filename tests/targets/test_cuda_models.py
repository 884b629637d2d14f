"""Models on CUDA, as far as fake CUDA tensors can show. tests/gpu has the same on a device."""

import pytest
import torch
from torch._higher_order_ops.out_dtype import out_dtype
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_structure
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig

import trtparity
from tests.plugin.models import INT8, QuantizedLinear, qd
from tests.support import export
from tests.targets.fake_cuda import CUDA, exported_on_cuda, fake_on_cuda, model_on_cuda, relabel
from tests.weights.models import Holding, linear, quantized
from trtparity._host import host_api
from trtparity._host.loading import host
from trtparity.checking.inputs.subject import Subject
from trtparity.checking.running.calls import Call
from trtparity.checking.running.compiled import Compiled
from trtparity.checking.verdict.judging import judge
from trtparity.graph.devices import gpu_of
from trtparity.testing import assert_parity, without_gpu

aten = torch.ops.aten
X = torch.randn(4, 64)


@pytest.fixture
def mode():
    return FakeTensorMode(allow_non_fake_inputs=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a program with a GPU's graph needs its weights there")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_torchaos_int8_matmul_off_the_cpu_stays_in_the_engine(dtype):
    model, x = quantized(linear(dtype=dtype), Int8DynamicActivationInt8WeightConfig()), X.to(dtype)
    program = exported_on_cuda(model, x)
    assert out_dtype in {node.target for node in program.graph.nodes}
    report, on_cpu = assert_parity(program, (x,)), assert_parity(model, (x,))
    assert [(each.quantization, each.reads) for each in report.layers] == [
        (each.quantization, each.reads) for each in on_cpu.layers
    ]


@pytest.mark.parametrize(
    "model",
    [
        lambda a: out_dtype(aten.mm.default, torch.int32, a, a.T),
        lambda a: out_dtype(aten.mm.default, torch.int32, a.float(), a.float().T),
        lambda a: out_dtype(aten.mul.Tensor, torch.int32, a, a),
    ],
    ids=["integers", "floats", "product"],
)
def test_out_dtype_keeps_its_integers(model):
    assert_parity(model, (torch.randint(-128, 128, (4, 32), dtype=torch.int8),))


@pytest.mark.parametrize("x_on_cuda", [True, False])
def test_a_model_is_exported_where_it_is(mode, x_on_cuda):
    model = model_on_cuda(quantized(linear(), Int8DynamicActivationInt8WeightConfig()), mode)
    weight, x = model[0].weight, fake_on_cuda(mode, X) if x_on_cuda else mode.from_tensor(X)
    with mode:
        program = Subject(model, (x,), None, None).export()
    assert out_dtype in {node.target for node in program.graph.nodes}
    assert model[0].weight is weight


def test_cuda_tensors_in_closures_and_a_hard_coded_device_are_followed(mode):
    offset = fake_on_cuda(mode, X)
    subject = Subject(
        lambda x: x + offset + torch.ones(64, device="cuda:0"), (fake_on_cuda(mode, X),), None, None
    )
    assert gpu_of(subject.export().graph_module) == CUDA
    with mode:
        assert subject.eager(subject.inputs)[0].outputs[0].is_cpu


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_without_a_gpu_a_hard_coded_device_means_the_cpu():
    def model(x):
        return x.cuda() * torch.arange(64, device="cuda") + torch.ones(64).to("cuda:0", torch.float16)

    assert "names a CUDA device" in str(assert_parity(model, (X,)))


def test_the_graph_that_was_decomposed_for_cuda_is_the_one_that_is_judged(mode):
    def model(q):
        return aten._scaled_dot_product_efficient_attention(q, q * 2, q + torch.full_like(q, 3), None, False)[
            0
        ]

    q, compiled = torch.randn(1, 2, 8, 16), Compiled()
    program = export(model, (fake_on_cuda(mode, q),))
    with trtparity.enabled():
        compiled.compile(program, [q], {"min_block_size": 1})
    wanted = torch.nn.functional.scaled_dot_product_attention(q, q * 2, q + 3)
    assert compiled.partitions
    (got,) = compiled.calls([q], tree_structure(((q,), {})), 1)
    assert not judge(compiled, [q], got, Call([wanted], [q], structure=got.structure)).differences
    assert judge(compiled, [q], got, Call([wanted * 1.01], [q], structure=got.structure)).differences
    assert gpu_of(program.graph_module) == CUDA


def with_a_cpu_scale(x, scale, zero):
    codes = qd.quantize_per_tensor.tensor(x, scale, zero, *INT8)
    return qd.dequantize_per_tensor.tensor(codes, scale, zero, *INT8).cumsum(1)


@pytest.mark.parametrize("offload", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: (QuantizedLinear(zero_point=3), X[:, :32].contiguous()),
        lambda: (quantized(linear(), Int8WeightOnlyConfig()), X),
        lambda: (Holding(with_a_cpu_scale, scale=torch.tensor(0.25), zero=torch.tensor(3)), X),
    ],
    ids=["zero point", "torchao", "0-d CPU scale"],
)
def test_no_pass_mixes_devices(make, offload):
    """The nodes are on CUDA, and the constants and all 0-d tensors on the CPU."""
    (model, x), devices = make(), set()

    def is_scalar(node):
        return getattr(node.meta.get("val"), "shape", None) == ()

    def note(gm, settings):
        devices.update(node.meta["val"].device for node in gm.graph.nodes if node.target is aten.mm.default)
        devices.add(gm.graph.output_node().args[0][0].meta["val"].device)
        return gm

    with (
        trtparity.enabled(),
        without_gpu() as partitions,
        host_api.lowering_with(lambda gm, settings: relabel(gm, staying=is_scalar), first=True),
        host_api.lowering_with(note),
    ):
        settings = {"min_block_size": 1, "offload_module_to_cpu": offload, "require_full_compilation": True}
        module = host().dynamo.compile(export(model, (x,)), arg_inputs=[x], **settings)
    assert (len(partitions), devices) == (1, {CUDA})
    torch.testing.assert_close(module(x), model(x))
