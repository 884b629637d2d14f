"""Quantized layers and models just build, on narrow kernels wherever the builder has them."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.beside_eager import assert_matches_eager
from tests.quantize.sources import FLOATS, dq, dq_channels, pt2e, q, qdq, weight, x86
from tests.support import Function, build, outcomes
from trtparity.testing import assuming

ACTIVATIONS = {
    "symmetric": (0, torch.int8),
    "affine_int8": (-31, torch.int8),
    "affine_uint8": (97, torch.uint8),
}
activations = pytest.mark.parametrize("grid", ACTIVATIONS.values(), ids=list(ACTIVATIONS))

# The function, input shape, weight shape and options.
CONVOLUTIONS = {
    "plain": (functional.conv2d, (2, 4, 7, 7), (6, 4, 3, 3), {}),
    "padded": (functional.conv2d, (2, 4, 7, 6), (6, 4, 3, 3), {"padding": (1, 2), "stride": 2}),
    "same": (functional.conv2d, (2, 4, 7, 6), (6, 4, 2, 4), {"padding": "same"}),
    "dilated": (functional.conv2d, (2, 4, 7, 7), (6, 4, 3, 3), {"padding": 2, "dilation": 2}),
    "depthwise": (functional.conv2d, (2, 8, 7, 7), (8, 1, 3, 3), {"padding": 1, "groups": 8}),
    "grouped": (functional.conv2d, (2, 8, 7, 7), (6, 4, 3, 3), {"padding": 1, "groups": 2}),
    "one_output": (functional.conv2d, (2, 4, 7, 7), (1, 4, 3, 3), {"padding": 1}),
    "unbatched": (functional.conv2d, (4, 7, 7), (6, 4, 3, 3), {"padding": 1}),
    "1d": (functional.conv1d, (2, 4, 9), (6, 4, 3), {"padding": 1}),
    "3d": (functional.conv3d, (1, 4, 5, 5, 5), (6, 4, 3, 3, 3), {"padding": 1}),
}
TRANSPOSED = {
    "1d": (functional.conv_transpose1d, (2, 4, 5), (4, 6, 3), {"stride": 2}),
    "2d": (
        functional.conv_transpose2d,
        (2, 4, 5, 5),
        (4, 6, 3, 3),
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
    "grouped": (functional.conv_transpose2d, (2, 4, 5, 5), (4, 3, 2, 2), {"stride": 2, "groups": 2}),
    "3d": (functional.conv_transpose3d, (1, 4, 3, 3, 3), (4, 6, 2, 2, 2), {"stride": 2}),
}


@pytest.mark.sweep
@pytest.mark.convolution
@activations
@pytest.mark.parametrize(
    ("convolve", "shape", "kernel_shape", "options"), CONVOLUTIONS.values(), ids=list(CONVOLUTIONS)
)
def test_convolution(convolve, shape, kernel_shape, options, grid, int8_convolution):
    kernel, bias = weight(*kernel_shape), torch.randn(kernel_shape[0])
    report = assert_matches_eager(
        lambda x: convolve(qdq(x, 0.02, *grid), kernel(), bias, **options), (torch.randn(shape),)
    )
    (layer,) = report.layers
    assert layer.quantization == ("native" if int8_convolution else "emulated")
    assert int8_convolution or "no convolution on INT8" in layer.advice
    assert outcomes(report, "trtparity.quantize") == {layer.quantization}
    assert report.constants["INT8"] == kernel().numel()


@pytest.mark.sweep
@pytest.mark.convolution
@activations
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("convolve", "shape", "kernel_shape", "options"), TRANSPOSED.values(), ids=list(TRANSPOSED)
)
def test_transposed_convolution(convolve, shape, kernel_shape, options, axis, grid):
    kernel = weight(*kernel_shape, axis=axis)
    report = assert_matches_eager(
        lambda x: convolve(qdq(x, 0.02, *grid), kernel(), **options), (torch.randn(shape),)
    )
    assert report.constants["INT8"] == kernel().numel()


@pytest.mark.convolution
@pytest.mark.parametrize("dtype", FLOATS)
def test_padded_convolution_of_given_codes_with_dynamic_sizes(dtype, int8_convolution):
    kernel, codes = weight(6, 4, 3, 3, out=dtype), torch.randint(0, 256, (2, 4, 5, 5), dtype=torch.uint8)
    report = assert_matches_eager(
        lambda x: functional.conv2d(dq(x, 0.02, 97, dtype), kernel(), padding=1),
        (codes,),
        dynamic_shapes=({0: Dim("batch", max=3), 2: Dim("height", min=3, max=9)},),
    )
    assert report.layers[0].quantization == ("native" if int8_convolution else "emulated")


LINEARS = {
    "linear": lambda x, w, b: functional.linear(x, w, b),
    "no_bias": lambda x, w, b: functional.linear(x, w),
    "matmul": lambda x, w, b: x @ w.t(),
    "addmm_behind_a_view": lambda x, w, b: torch.addmm(b, x.reshape(-1, 64), w.t()),
}


@pytest.mark.sweep
@activations
@pytest.mark.parametrize("linear", LINEARS.values(), ids=list(LINEARS))
def test_linear_is_native(linear, grid):
    kernels = {dtype: weight(8, 64, out=dtype) for dtype in FLOATS}
    biases = {dtype: torch.randn(8, dtype=dtype) for dtype in FLOATS}
    report = assert_matches_eager(
        lambda *xs: [linear(qdq(x, 0.02, *grid), kernels[x.dtype](), biases[x.dtype]) for x in xs],
        tuple(torch.randn(2, 3, 64, dtype=dtype) for dtype in FLOATS),
    )
    assert outcomes(report, "quantize") == {"native"}
    assert [layer.operands for layer in report.layers] == [["int8", "int8"]] * len(FLOATS)


def test_the_offset_of_a_half_model_costs_no_accuracy():
    kernel, x = weight(64, 1024, out=torch.float16), torch.randn(8, 1024).relu().half()

    def model(x):
        return functional.linear(qdq(x, 0.02, 0, torch.uint8), kernel())

    exact = functional.linear(qdq(x, 0.02, 0, torch.uint8).double(), kernel().double())
    assert (build(model, (x,))[0](x) - exact).norm() < 3 * (model(x) - exact).norm()


@pytest.mark.parametrize("activation", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn])
def test_any_pair_of_types_builds(activation, stored):
    codes = q(torch.randn(8, 16), 0.05, dtype=stored)
    for between in (torch.clone, lambda x: x * 2):
        report = assert_matches_eager(
            lambda x, between=between: functional.linear(
                between(qdq(x, 0.05, dtype=activation)), dq(codes, 0.05)
            ),
            (torch.randn(4, 16),),
        )
        has_kernel = activation == stored  # the builder moves the factor past the matmul
        assert report.layers[0].quantization == ("native" if has_kernel else "emulated")


def test_affine_weights_beside_affine_activations():
    codes, zero_points = torch.randint(0, 256, (8, 16), dtype=torch.uint8), torch.randint(0, 256, (8,))
    scales = torch.rand(8) / 50

    def model(x):
        return functional.linear(qdq(x, 0.02, 97, torch.uint8), dq_channels(codes, scales, zero_points))

    assert assert_matches_eager(model, (torch.randn(4, 16),)).constants["INT8"] == codes.numel()


@activations
def test_a_shared_weight_and_an_embedding(grid):
    table = weight(512, 512)

    def model(ids):
        shared = table()
        hidden = functional.linear(qdq(functional.embedding(ids, shared), 0.005, *grid), shared)
        return functional.linear(qdq(hidden, 0.02, *grid), shared)

    report = assert_matches_eager(model, (torch.tensor([[3, 500, 7]]),))
    assert report.constants["INT8"] == 512 * 512


@activations
def test_attention_on_quantized_operands(grid):
    def model(*operands):
        return functional.scaled_dot_product_attention(*(qdq(each, 0.03, *grid) for each in operands))

    assert_matches_eager(model, tuple(torch.randn(1, 2, 8, 16) for _ in range(3)))


@pytest.mark.convolution
@pytest.mark.parametrize("skip_is_quantized", [True, False])
def test_a_float_skip_is_reported(skip_is_quantized):
    kernel = weight(4, 4, 3, 3)

    def model(x):
        y = functional.conv2d(qdq(x, 0.03), kernel(), padding=1)
        return (y + (qdq(x, 0.03) if skip_is_quantized else x)).relu()

    report = assert_matches_eager(model, (torch.randn(1, 4, 6, 6),))
    assert ("not fed by Q/DQ" in " ".join(str(report).split())) is not skip_is_quantized


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.left, self.right = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 8, 1)
        self.head = nn.Sequential(
            nn.AvgPool2d(2), nn.Conv2d(16, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([(self.left(x) + x).relu(), self.right(x)], 1))


def arm():
    from torchao.quantization.pt2e.quantizer import arm_inductor_quantizer as library

    return library.ArmInductorQuantizer().set_global(library.get_default_arm_inductor_quantization_config())


@pytest.mark.sweep
@pytest.mark.convolution
@pytest.mark.parametrize(
    "quantizer", [x86, arm, lambda: x86(reduce_range=True), lambda: x86(is_dynamic=True)]
)
@pytest.mark.parametrize("fold", [True, False])
@pytest.mark.filterwarnings("error:Converting a tensor with requires_grad")
def test_pt2e_defaults(quantizer, fold, int8_convolution):
    pytest.importorskip("torchao")
    x = torch.randn(2, 3, 8, 8)
    program = pt2e(Branches(), (x,), quantizer(), ({0: Dim("batch", max=4)},), fold_quantize=fold)
    report = assert_matches_eager(program, (x,), min_block_size=5)
    assert report.engines == 1
    assert report.layers[-1].quantization == "native"
    # A padded convolution cannot take a zero point that is known only at run time.
    is_static = not any("choose_qparams" in str(node.target) for node in program.graph.nodes)
    if int8_convolution and is_static:
        assert "emulated" not in {layer.quantization for layer in report.layers}


def test_convolutions_are_emulated_where_the_builder_lacks_them():
    kernel = weight(4, 4, 3, 3)
    with assuming(int8_convolution=False):
        report = assert_matches_eager(
            lambda x: functional.conv2d(functional.max_pool2d(qdq(x, 0.03), 2), kernel()),
            (torch.randn(1, 4, 8, 8),),
        )
    assert report.layers[0].operands == ["emulated int8", "int8"]


@pytest.mark.weekly
def test_a_saved_program_compiles_in_a_new_process(tmp_path):
    kernel, scale, x = weight(8, 16), torch.full((1, 1), 0.02), torch.randn(3, 16)

    def model(x):
        return trtparity.dequantize(
            trtparity.quantize(functional.linear(qdq(x, 0.02, 5), kernel()), scale), scale
        )

    program = torch.export.export(Function(model), (x,), dynamic_shapes=({0: Dim("batch", max=8)},))
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "io.pt")
    script = (
        "import sys, torch, trtparity, torch.ao.quantization.fx._decomposed;"
        "program = torch.export.load(sys.argv[1] + '/model.pt2'); x, y = torch.load(sys.argv[1] + '/io.pt');"
        "assert torch.equal(program.module()(x), y);"
        "assert len(trtparity.testing.assert_parity(program, (x,)).runs) >= 3"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.convolution
@pytest.mark.parametrize("rank", [1, 2])
def test_a_transposed_convolution_in_bf16(rank):
    kernel, x = (
        weight(8, 4, *[2] * rank, axis=1, out=torch.bfloat16),
        torch.randn(2, 8, *[4] * rank).bfloat16(),
    )
    convolve = getattr(torch.nn.functional, f"conv_transpose{rank}d")
    report = assert_matches_eager(lambda x: convolve(qdq(x, 0.03), kernel(), stride=2), (x,))
    assert report.constants["INT8"] == kernel().numel()


@pytest.mark.parametrize(("lowest", "quantization"), [(-127, "native"), (1, "emulated")])
def test_a_large_offset_cancels(lowest, quantization):
    """On sparse inputs the zero point's share is far above the result, more so with weights of one sign."""
    codes, scales = torch.randint(lowest, 128, (8, 8192), dtype=torch.int8), torch.full((8,), 0.0077)
    x = (torch.randn(4, 8192) - 2.5).relu()
    report = assert_matches_eager(
        lambda x: torch.nn.functional.linear(qdq(x, 0.061, 0, torch.uint8), dq_channels(codes, scales)), (x,)
    )
    assert report.layers[0].quantization == quantization


def test_padded_uint8_codes_stay_in_pytorch():
    def model(x):
        return dq(torch.nn.functional.pad(q(x + 1, 0.03, 100, torch.uint8), (1, 1), value=100), 0.03, 100)

    assert assert_matches_eager(model, (torch.randn(6),), allow_fallback=True).ok


ON_CODES = {
    "pool": lambda codes: functional.max_pool2d(codes, 2),
    "relu": lambda codes: codes.relu().clamp(max=9),
    "cat": lambda codes: torch.cat([codes, codes.flip(2)]),
    "pick": lambda codes: codes.chunk(2, 1)[1][:, :, [3, 0]],
}


@pytest.mark.parametrize("op", ON_CODES.values(), ids=list(ON_CODES))
def test_ops_between_a_quantize_and_its_dequantize(op):
    assert_matches_eager(lambda x: dq(op(q(x, 0.1)), 0.1), (torch.randn(1, 2, 4, 4),))
