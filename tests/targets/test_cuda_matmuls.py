"""The quantized matmuls that only CUDA has. The expected values are products of torchao's own weights."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.float8.inference import Float8MMConfig
from torchao.quantization import Float8Tensor, Int4TilePackedTo4dTensor, PerRow, PerTensor
from torchao.quantization import quant_primitives as primitives
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs
from torchao.quantization.utils import pack_tinygemm_scales_and_zeros

from tests.support import build, export
from tests.targets.fake_cuda import exported_on_cuda
from tests.weights.models import Holding

FP8 = torch.float8_e4m3fn


def compiled_on_cuda(model, x, op):
    """The module, and the types that its matmul kernels read.

    Fake CUDA tensors have no values, so they only show that the graph that compiles is the one on CUDA.
    """
    program = export(model, (x,))
    ops, on_cuda = (
        [str(node.target) for node in each.graph.nodes] for each in (program, exported_on_cuda(model, x))
    )
    assert ops == on_cuda
    assert f"aten.{op}.default" in ops
    module, partition = build(program, (x,))
    return module, [
        each.type for kernel in partition.plan.kernels if kernel.multiplies for each in kernel.tensors
    ]


def in_tensor_core_tiles(codes, inner_tiles=8):
    """Word by word, as `_convert_weight_to_int4pack` places them on CUDA."""
    shape = (len(codes) // 8, codes.shape[1] // (16 * inner_tiles), 32, inner_tiles // 2)
    words, rows = [], codes.tolist()
    for tile, block, lane, word in itertools.product(*map(range, shape)):
        row, first = rows[8 * tile + lane // 4], 16 * (block * inner_tiles + 2 * word) + 2 * (lane % 4)
        words.append(sum(row[first + at] << 4 * n for n, at in enumerate((0, 8, 16, 24, 1, 9, 17, 25))))
    return torch.tensor(words).int().view(shape)


@pytest.mark.parametrize(("outputs", "inputs"), [(32, 1024), (20, 256)])
def test_torchaos_int4_weight_reaches_the_int4_kernel(outputs, inputs):
    layer, x, block = nn.Linear(inputs, outputs).bfloat16(), torch.randn(4, inputs).bfloat16(), (1, 128)
    padded = functional.pad(layer.weight.detach(), (0, -inputs % 1024, 0, -outputs % 8))
    limits = (torch.int32, 0, 15)
    scale, offset = primitives._choose_qparams_affine_tinygemm(
        padded, primitives.MappingType.ASYMMETRIC, block, *limits, zero_point_dtype=torch.bfloat16
    )
    codes = primitives._quantize_affine_tinygemm(padded, block, scale, offset, *limits)
    weight = primitives._dequantize_affine_tinygemm(codes, block, scale, offset, *limits)[:outputs, :inputs]
    both = pack_tinygemm_scales_and_zeros(scale.reshape(len(padded), -1), offset.reshape(len(padded), -1))
    tiled = Int4TilePackedTo4dTensor(in_tensor_core_tiles(codes), both, list(block), layer.weight.shape)
    layer.weight = nn.Parameter(tiled, requires_grad=False)
    module, types = compiled_on_cuda(layer, x, "_weight_int4pack_mm")
    wanted = functional.linear(x.float(), weight.float(), layer.bias.float())
    torch.testing.assert_close(module(x).float(), wanted, rtol=0, atol=0.02)
    assert "int4" in types


@pytest.mark.parametrize("granularity", [PerTensor(), PerRow()], ids=["tensor", "row"])
def test_torchaos_fp8_layer_reaches_the_fp8_kernel(granularity):
    layer, x = nn.Linear(64, 32).bfloat16(), torch.randn(16, 64).bfloat16()
    options = {"granularity": granularity, "mm_config": Float8MMConfig()}
    weight = Float8Tensor.from_hp(
        layer.weight, **options, act_quant_kwargs=QuantizeTensorToFloat8Kwargs(**options)
    )
    layer.weight = nn.Parameter(weight, requires_grad=False)
    module, types = compiled_on_cuda(layer, x, "_scaled_mm")
    factors = (each.dequantize(torch.float32) for each in (Float8Tensor.from_hp(x, **options), weight))
    torch.testing.assert_close(
        module(x).float(), functional.linear(*factors, layer.bias.float()), rtol=0, atol=0.02
    )
    assert types.count("fp8") == 2


@pytest.mark.skipif(not hasattr(functional, "scaled_mm"), reason="this PyTorch has no such op")
@pytest.mark.parametrize("recipe", ["TensorWise", "RowWise", "BlockWise1x128"])
def test_scaled_mm_with_each_layout_of_scales(recipe):
    rows, columns = {"TensorWise": (1, 1), "RowWise": (16, 128), "BlockWise1x128": (16, 1)}[recipe]
    blocks = 2 if recipe.startswith("Block") else 1
    scale_a, scale_b = torch.rand(rows, blocks) / 16 + 0.1, torch.rand(blocks, columns) / 16 + 0.1
    x, weight = torch.randn(16, 256), torch.randn(128, 256).to(FP8)
    first = getattr(functional.ScalingType, recipe)
    second = functional.ScalingType.BlockWise128x128 if blocks > 1 else first
    given_a = scale_a.t().contiguous().t()
    given_b = functional.pad(scale_b.t(), (0, 2)).t() if blocks > 1 else scale_b

    def model(x, weight, a, b):
        return functional.scaled_mm(x.clamp(-448, 448).to(FP8), weight.t(), a, first, b, second)

    layer = Holding(model, weight=weight, a=given_a, b=given_b)
    module, types = compiled_on_cuda(layer, x, "_scaled_mm_v2")
    left = x.to(FP8).float() * scale_a.repeat_interleave(256 // blocks, 1)
    right = weight.t().float() * scale_b.repeat_interleave(256 // blocks, 0)
    torch.testing.assert_close(module(x).float(), left @ right, rtol=2**-7, atol=0.01)
    assert blocks > 1 or types.count("fp8") == 2


def test_torchaos_triton_kernel_for_fp8_blocks(monkeypatch):
    blockwise = pytest.importorskip("torchao.kernel.blockwise_quantization")
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # it defines the op only beside a GPU
    x, weight, scales = torch.randn(4, 256), torch.randn(128, 256).to(FP8), torch.rand(4, 2) / 16 + 0.1

    def model(x, weight, a, b):
        return blockwise.blockwise_fp8_gemm(x.clamp(-448, 448).to(FP8), a, weight, b)

    module, _ = build(Holding(model, weight=weight, a=scales, b=scales[:1].clone()), (x,))
    by_input = scales.repeat_interleave(128, 1)
    wanted = (x.to(FP8).float() * by_input) @ (weight.float() * by_input[:1]).t()
    torch.testing.assert_close(module(x).float(), wanted, rtol=2**-7, atol=0.01)
