"""ModelOpt's block formats. Its NVFP4 and MX run only on CUDA, so torchao supplies the expected values."""

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.quantization.utils import export_torch_mode
from torch.export import Dim
from torchao.prototype.mx_formats import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from tests.support import build, export, layers
from tests.weights.models import FP4, FP8, Holding, assert_same, linear, run, varied
from trtparity.testing import assert_parity, assuming

# The block size, the op's four counts of bits, and torchao's element type.
FORMATS = {
    "nvfp4": (16, (4, 2, 8, 4), None),
    "mxfp8": (32, (8, 4, 9, 8), FP8),
    "mxfp4": (32, (4, 2, 9, 8), FP4),
    "mxfp6": (32, (6, 3, 9, 8), "fp6_e3m2"),
}
AMAX = torch.tensor(23.7)


def modelopt(x, name, amax=AMAX):
    block, bits, _ = FORMATS[name]
    return torch.ops.tensorrt.dynamic_block_quantize_op(x, block, amax if name == "nvfp4" else None, *bits)


def torchao(x, name, amax=AMAX):
    block, _, element = FORMATS[name]
    rows = torch.nn.functional.pad(x, (0, -x.shape[-1] % block)).reshape(x[..., 0].numel(), -1)
    if name == "nvfp4":
        tensor = NVFP4Tensor.to_nvfp4(rows.float(), per_tensor_scale=per_tensor_amax_to_scale(amax))
    else:
        tensor = MXTensor.to_mx(rows.float(), element, block, ScaleCalculationMode.RCEIL)
    return tensor.dequantize()[:, : x.shape[-1]].reshape(x.shape).to(x.dtype)


def activation(name):
    return Holding(lambda x, amax: modelopt(x, name, amax), amax=AMAX)


SHAPES = {
    "matrix": ((5, 64), torch.float32),
    "vector": ((64,), torch.bfloat16),
    "rank_5": ((2, 1, 1, 2, 16), torch.float16),
    "short_last_block": ((2, 3, 40), torch.float32),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("shape", "dtype"), SHAPES.values(), ids=list(SHAPES))
@pytest.mark.parametrize("name", FORMATS)
def test_activations(name, shape, dtype):
    x = varied(*shape, dtype=dtype)
    got, partition = run(activation(name), x)
    assert_same(got, torchao(x, name))
    assert layers(partition)["DYNAMIC_QUANTIZE"] == (name != "mxfp6")


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_activations_without_the_layer(name):
    x = varied(2, 3, 40)
    x[0, 0] = 0
    with assuming(**{f"dynamic_{name}": False}):
        got, partition = run(activation(name), x)
    assert_same(got, torchao(x, name))
    assert not layers(partition)["DYNAMIC_QUANTIZE"]


def test_an_amax_measured_at_run_time():
    x = varied(4, 32)
    assert_same(
        run(lambda x: modelopt(x, "nvfp4", x.abs().amax()), x)[0], torchao(x, "nvfp4", x.abs().amax())
    )


@pytest.mark.parametrize("exact_rounding", [False, True])
def test_an_inferred_size_with_a_dynamic_length(exact_rounding):
    model = Holding(lambda x, amax: modelopt(x.reshape(1, x.shape[1], -1), "nvfp4", amax), amax=AMAX)
    sizes = ({1: Dim("s", max=16)},)
    module, _ = build(model, (varied(1, 3, 2, 16),), dynamic_shapes=sizes, exact_rounding=exact_rounding)
    for length in (1, 2, 16):
        x = varied(1, length, 2, 16)
        assert_same(module(x), torchao(x.flatten(2), "nvfp4"))


def test_a_dynamic_blocked_axis():
    module, _ = build(activation("mxfp8"), (varied(2, 40),), dynamic_shapes=({1: Dim("n", min=2, max=99)},))
    for length in (2, 32, 99):
        x = varied(2, length)
        assert_same(module(x), torchao(x, "mxfp8"))


def constant_types(partition):
    network = partition.network
    constants = (network.get_layer(i).get_output(0) for i in range(network.num_layers))
    return {tensor.dtype.name for tensor in constants}


@pytest.mark.parametrize("columns", [64, 40])
@pytest.mark.parametrize(
    ("name", "types"), [("nvfp4", {"FP4", "FP8"}), ("mxfp8", {"FP8", "E8M0"}), ("mxfp4", {"FP4", "E8M0"})]
)
def test_weights(name, types, columns):
    weight = varied(8, columns)
    weight[1] = 0
    model = Holding(lambda x, weight, amax: x @ modelopt(weight, name, amax).T, weight=weight, amax=AMAX)
    got, partition = run(model, torch.eye(columns))
    assert_same(got, torchao(weight, name).T)
    assert types <= constant_types(partition)


def exported(model, config, x):
    mtq.quantize(model, config, lambda model: model(x))
    with export_torch_mode():
        return export(model, (x,))


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "mxfp4"])
def test_modelopts_own_configs(name):
    model, x = linear(), varied(2, 3, 64)
    weight, bias = model[0].weight.clone(), model[0].bias.clone()
    got, partition = run(exported(model, getattr(mtq, f"{name.upper()}_DEFAULT_CFG"), x), x)
    wanted = torchao(x, name, x.abs().max()) @ torchao(weight, name, weight.abs().max()).T + bias
    torch.testing.assert_close(got, wanted)
    assert layers(partition)["DYNAMIC_QUANTIZE"] == 1


def test_nvfp4_convolution():
    model, x = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3, bias=False)), varied(1, 4, 5, 20)
    weight = model[0].weight.detach().clone()
    got, _ = run(exported(model, mtq.NVFP4_DEFAULT_CFG, x), x)
    wanted = torch.conv2d(torchao(x, "nvfp4", x.abs().max()), torchao(weight, "nvfp4", weight.abs().max()))
    torch.testing.assert_close(got, wanted)


def test_block_activations_beside_an_int8_weight():
    codes, scale = torch.randint(-128, 128, (8, 64), dtype=torch.int8), torch.rand(8, 1) / 100
    model = Holding(
        lambda x, codes, scale: modelopt(x, "mxfp8") @ (codes * scale).T, codes=codes, scale=scale
    )
    x = varied(4, 64)
    torch.testing.assert_close(run(model, x)[0], torchao(x, "mxfp8") @ (codes * scale).T)


def test_mxint8_has_whole_steps_of_a_power_of_two():
    x = torch.tensor([[254.0, 3.0, 5.0, -1.2] + [0.0] * 28])
    got, _ = run(lambda x: torch.ops.tensorrt.dynamic_block_quantize_op(x, 32, None, 8, 0, 9, 8), x)
    assert got[0, :4].tolist() == [254.0, 4.0, 4.0, -2.0]


def test_int4_blocks_that_do_not_divide_the_axis():
    model, config = linear(20, 2, bias=False), {"num_bits": 4, "block_sizes": {-1: 16}}
    rules = [{"quantizer_name": "*", "enable": False}, {"quantizer_name": "*weight_quantizer", "cfg": config}]
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"})
    assert model[0].weight_quantizer.amax.numel() == 2 * 2
    report = assert_parity(model, (torch.eye(20),))
    assert (report.runs[0].error, report.constants["INT4"]) == (0, 2 * 32)
