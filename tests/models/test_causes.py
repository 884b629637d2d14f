"""The smallest case of each thing that kept a real model from being one engine, beyond the witnesses."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.support import build

attend = functional.scaled_dot_product_attention


def assert_right_at_each_length(model, inputs, lengths=(9, 6, 14), **settings):
    """In one engine. `inputs(length)` gives the arguments, and the first length is the example's."""
    example, longer = inputs(lengths[0]), inputs(lengths[0] + 1)
    length = Dim.AUTO(min=min(lengths), max=max(lengths))
    shapes = [
        {axis: length for axis, size in enumerate(x.shape) if size != other.shape[axis]}
        for x, other in zip(example, longer, strict=True)
    ]
    module, _ = build(model, example, dynamic_shapes=shapes, **settings)
    for args in map(inputs, lengths):
        torch.testing.assert_close(list(module(*args)), list(model(*args)))


def rows(length):
    return (torch.randn(2, length, 12),)


def _heads(x):
    heads = x.reshape(2, x.shape[1], -1, 4).transpose(1, 2)
    return [attend(heads, heads, heads), *heads.split([1, 2], 1), heads[:, :1].squeeze(1)]


def _sized(x):
    length = x.shape[1]
    sizes = (torch.sym_max(length, 8), math.ceil(length / 4), math.trunc(length * 1.5), x.numel() // 5)
    return [x.new_ones(size) + x.sum() for size in sizes]


def _pooled(x):
    x = x[None]
    return [
        functional.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False),
        functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        functional.avg_pool2d(x, 2, divisor_override=5),
        functional.max_pool2d(x - 9, 3, 2, 1, ceil_mode=True),
    ]


def _resized(x):
    modes = [("nearest", None), ("bilinear", False), ("bilinear", True), ("bicubic", False)]
    images, size = x.transpose(0, 1)[:, None], (3, x.shape[1] + 1)
    return [functional.interpolate(images, size, mode=mode, align_corners=align) for mode, align in modes]


def _in_blocks(x):
    """`-n % 4` is negative in C. The builder takes minutes unless it knows that a block is static."""
    blocks = functional.pad(x, (0, 0, 0, -x.shape[1] % 4)).reshape(2, -1, 4, 12)
    return [torch.ones(blocks.shape[2], blocks.shape[2]).tril() @ blocks]


def _masked(x):
    first, rows, each = x[..., 0] > 0, x.clone(), x.clone()
    rows[first] = torch.arange(12.0)
    each[:, torch.arange(x.shape[1]) % 20 < 3] = x[:, -3:]
    return [rows, each]


QUERIES = torch.linspace(-1, 1, 72).reshape(1, 2, 3, 12)
DYNAMIC = {
    "constant_queries": lambda x: [attend(QUERIES, x[None], x[None]), attend(*[QUERIES] * 3) + x.sum()],
    "resizing": _resized,
    "gather": lambda x: [x.gather(1, (x > 0).long()), x.abs().log1p()],
    "an_input_is_only_cast": lambda x: [x.half(), x.sin()],
    "a_reshape_infers_a_static_size": _heads,
    "size_arithmetic": _sized,
    "strides": lambda x: [
        x.permute(2, 0, 1).as_strided([12, 2, x.shape[1]], [1, 12 * x.shape[1], 12]),
        x.as_strided([x.shape[1] - 1, 24], [12, 1], 3),
        x[..., 2:6].as_strided([2, x.shape[1] - 1, 2, 4], [12 * x.shape[1], 12, 12, 1]),
    ],
    "top_k_of_a_dynamic_count": lambda x: [
        *x.topk(torch.sym_min(x.shape[1], 8), 1),
        *(x > 0).long().flatten().sort(stable=True),
    ],
    "pooling": _pooled,
    "padding_to_whole_blocks": _in_blocks,
    "writes_by_a_mask": _masked,
    "windows": lambda x: [x[..., :4].unfold(1, 3, 2), functional.adaptive_avg_pool1d(x.mT, 4)],
    "a_size_as_a_float": lambda x: [x / torch.sym_sqrt(x.shape[1]), x.std(1)],
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", DYNAMIC)
def test_a_dynamic_length(name):
    assert_right_at_each_length(DYNAMIC[name], rows)


@pytest.mark.parametrize("size", [(5, 6), (6, 7)])
def test_static_pooling_over_an_edge(size):
    trtparity.testing.assert_parity(_pooled, (torch.randn(2, *size),))


@pytest.mark.parametrize("settings", [{}, {"decompose_attention": True, "use_fp32_acc": True}])
def test_a_query_that_sees_no_key_gets_zeros(settings):
    def model(x, seen):
        additive = torch.zeros(seen.shape).masked_fill(~seen, -math.inf)
        lowest = additive.clamp(min=torch.finfo(torch.float32).min)  # these rows are not empty
        cases = [(x, seen), (x.sin(), additive), (x.cos(), lowest), (x[0], seen)]
        return [attend(each, each, each, mask) for each, mask in cases]

    def left_padded(length):
        return torch.randn(1, 2, length, 4), torch.ones(length, length).tril().cumsum(1).tril() > 2

    assert_right_at_each_length(model, left_padded, **settings)


@pytest.mark.parametrize("fused", [False, True])
def test_qat_with_a_dynamic_batch(fused):
    from torch.ao import quantization

    model = torch.nn.Sequential(quantization.QuantStub(), torch.nn.Linear(12, 8), torch.nn.ReLU())
    model.qconfig = quantization.get_default_qat_qconfig("x86", version=int(fused))
    x = torch.randn(4, 12)
    quantization.prepare_qat(model.train(), inplace=True)(x)
    shapes = ({0: Dim("batch", min=1, max=8)},)
    trtparity.testing.assert_parity(trtparity.prepare(model.eval()), (x,), dynamic_shapes=shapes)


class _Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.out = torch.nn.Linear(16, 48), torch.nn.Linear(16, 16)

    def forward(self, x):
        heads = (each.view(2, 5, 2, 8).transpose(1, 2) for each in self.into(x).chunk(3, -1))
        return self.out(attend(*heads).transpose(1, 2).contiguous().reshape(2, 5, 16))


def test_quantized_attention_decomposes():
    x = torch.randn(2, 5, 16)
    program = trtparity.ptq.quantize(_Attention().eval(), [x])
    trtparity.testing.assert_parity(program, (x,), decompose_attention=True)


def test_a_comparison_of_sizes_falls_back():
    shapes = ({1: Dim("length", min=2, max=12)},)
    trtparity.testing.assert_parity(
        lambda x: x.where(torch.scalar_tensor(x.shape[1] > 7, dtype=torch.bool), -x),
        rows(9),
        dynamic_shapes=shapes,
        allow_fallback=True,
    )
