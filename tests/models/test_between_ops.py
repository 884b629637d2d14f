"""What models do between their layers: casts, bits, indices, bags, complex numbers and tied tables."""

import itertools
import math
import operator

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import trtparity
from tests.models.comparing import assert_one_engine
from tests.support import build, export
from trtparity._host.builder import targets
from trtparity._host.engines import compiling
from trtparity.testing import assert_parity, without_gpu

aten = torch.ops.aten


def test_floats_and_integers_cast_to_uint8():
    def model(image, ids):
        pixels = (image * 255).to(torch.uint8)
        return pixels.permute(1, 0), pixels.float() / 255, image.half().byte(), ids.byte().long() + 1

    ids = torch.tensor([-1, 255, 256, 2**40 + 3])
    assert_one_engine(model, (torch.tensor([[0, 0.5, 0.999], [1, 1.2, 0.001]]), ids), exact=True)


@pytest.mark.parametrize("gpu", ["12.0", "8.6"])
def test_fp8_round_trips_keep_eagers_overflow(gpu):
    def model(x):
        pairs = itertools.product((x, x.half()), (torch.float8_e4m3fn, torch.float8_e5m2))
        return [each.to(dtype).t().to(each.dtype) for each, dtype in pairs]

    x = torch.tensor([[0.3, -1e-3, 17, 448, 464, 465], [-1e3, 61439, 61440, -math.inf, 0, math.nan]])
    with targets.building_for(gpu):
        assert_one_engine(model, (x,), exact=True)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8], ids=str)
def test_bitwise_ops_of_integers(dtype):
    def model(a, b, count):
        pairs = [(a, b), (a, 15), (a, -8), (0x5A, a)]
        combined = [op(*pair) for pair, op in zip(pairs, itertools.cycle([operator.xor, operator.and_]))]
        return *combined, a | b, a & 0x70, a << 3, a >> 2, a << count, a >> count, 1 << count

    limits = torch.iinfo(dtype)
    a, b = torch.randint(limits.min, limits.max, (2, 12), dtype=dtype)
    a[:3] = torch.tensor([limits.min, limits.max, -1])
    count = torch.tensor([0, 1, 5, limits.bits - 2, limits.bits - 1, limits.bits], dtype=dtype).repeat(2)
    assert_one_engine(model, (a, b, count), exact=True)


def test_an_index_that_is_a_0d_tensor():
    def model(x, i):
        y = x.clone()
        y[i] = 3.0
        y[:, i] += 1
        return x[i], x[:, i - 1], x[x[:, 0].argmax()], x[i, i], y, x * (i.item() + 1)

    calls = [(torch.randn(rows, 5), torch.tensor(i)) for rows, i in ((4, 2), (6, -1), (3, 0))]
    assert_one_engine(model, *calls, dynamic_shapes=({0: Dim("rows", min=3, max=8)}, None), exact=True)


def test_writes_through_unbind_keep_the_sizes_dynamic():
    def model(boxes, scores):
        clipped = boxes * 2
        left, _, right, _ = clipped.unbind(-1)
        left.clamp_(min=0)
        for column in scores.unbind(1):
            column.mul_(right.add_(1))
        return clipped, left

    def inputs(count):
        return torch.randn(count, 4), torch.randn(count, 2)

    program = export(model, inputs(5), ({0: Dim("boxes", min=2, max=16)},) * 2)
    code = program.graph_module.code
    with trtparity.enabled(), without_gpu() as partitions:
        module = compiling.compile_program(program, inputs(5), {"min_block_size": 1})
    assert (len(partitions), program.graph_module.code) == (1, code)
    for given in map(inputs, (5, 2, 11)):
        eagers = [each.clone() for each in given]
        torch.testing.assert_close((module(*given), given), (model(*eagers), tuple(eagers)))


def test_the_diagonal_of_a_dynamic_square():
    def model(x):
        masked, shifted = x @ x.T, x @ x.T
        masked.diagonal().fill_(-torch.inf)
        shifted.diagonal(1).add_(1)
        return masked.softmax(-1), shifted

    calls = [(torch.randn(rows, 4),) for rows in (5, 3, 12)]
    assert_one_engine(model, *calls, dynamic_shapes=({0: Dim("rows", min=3, max=16)},))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool], ids=str)
def test_writes_by_strides(dtype):
    def model(x, cube):
        shuffled = cube.permute(2, 0, 1).clone()
        shuffled.as_strided([2, 3], [9, 2], 1).copy_(x[:2])
        filled = x.clone().fill_diagonal_(1, wrap=True), x.T.clone().fill_diagonal_(0)
        return *filled, cube.clone().fill_diagonal_(1), shuffled

    args = [torch.randint(-2, 2, shape).to(dtype) for shape in ((7, 3), (3, 3, 3))]
    assert_one_engine(model, tuple(args), exact=True)


def test_fp16_is_scaled_by_a_size_that_it_cannot_hold():
    def model(x):
        return x.sum() / x.numel(), x[0] * (x.shape[0] ** 2 / 4) * x[0]

    calls = [(torch.full((rows, 256), 0.125).half(),) for rows in (64, 512)]
    assert_one_engine(model, *calls, dynamic_shapes=({0: Dim("rows", min=2, max=512)},), exact=True)


def test_a_share_of_a_size_is_rounded_as_in_eager():
    def model(x):
        count = x.shape[0]
        places = torch.arange(count)
        masks = places < count * 0.6, places >= (1 - 0.85) * count, places < count - count * 0.7 + 0.2
        return *masks, (places / (count * 0.1)).long(), torch.full_like(x, count * 0.7).floor()

    calls = [(torch.ones(count),) for count in (16, 25, 26, 45, 50, 90, 100)]
    assert_one_engine(model, *calls, dynamic_shapes=({0: Dim("rows", max=100)},), exact=True)


def test_dynamic_ranges_of_floats():
    def model(x):
        count = x.shape[0]
        ranges = [(0, count, 1.5), (0, count / 4, 0.25), (0.5, count), (count, 0, -0.5)]
        return *(torch.arange(*each) for each in ranges), torch.arange(count, dtype=torch.bfloat16), x + 1

    calls = [(torch.ones(count),) for count in (9, 4, 301)]
    assert_one_engine(model, *calls, dynamic_shapes=({0: Dim.DYNAMIC},), exact=True)


def test_strided_writes_on_two_dynamic_axes():
    def model(x):
        y = x * 2
        y[-1, ::2] += 1
        y[1::2, -2] = 5
        y[::3, 1:-1] *= 3
        return y

    calls = [(torch.randn(shape),) for shape in ((6, 7), (9, 8), (5, 5))]
    assert_one_engine(model, *calls, dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},), exact=True)


def test_a_write_at_constant_positions_of_a_dynamic_axis():
    positions = torch.tensor([[4, 0, 2]])

    def model(x):
        return x.scatter(1, positions, x[:, :3] * 2)

    calls = [(torch.randn(1, length),) for length in (6, 9)]
    assert_one_engine(model, *calls, dynamic_shapes=({1: Dim.AUTO},), exact=True)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_frozen_embedding_bags(dtype):
    table = torch.randn(6, 4).to(dtype)
    modes = itertools.product(("sum", "mean", "max"), (None, 1))
    bags = [nn.EmbeddingBag.from_pretrained(table, mode=mode, padding_idx=at) for mode, at in modes]
    closed = nn.EmbeddingBag.from_pretrained(table, mode="sum", include_last_offset=True)

    def model(ids, offsets, weights, rows):
        results = [(bag(ids, offsets), bag(rows)) for bag in bags]
        return results, closed(ids, torch.cat([offsets, offsets[:1] + ids.shape[0]]), weights)

    def call(count, offsets):
        rows = torch.randint(3, (len(offsets), 2))
        return torch.randint(6, (count,)), torch.tensor(offsets), torch.rand(count).to(dtype), rows

    count, bag_count = {0: Dim("count", max=16)}, {0: Dim("bags", max=8)}
    calls, sizes = (call(7, [0, 2, 2, 5]), call(9, [0, 1, 9])), (count, bag_count, count, bag_count)
    assert_one_engine(model, *calls, dynamic_shapes=sizes, tolerance=4 * torch.finfo(dtype).eps)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.turn = nn.Buffer(torch.polar(torch.ones(16, 4), torch.randn(16, 4)))

    def forward(self, x, positions):
        n, pairs = x.shape[1], torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        angles = positions[:, None, None] * torch.arange(4.0)
        turns = (
            self.turn[:n].view(1, n, 1, 4),
            self.turn[:n, None],
            self.turn[positions].unsqueeze(1).conj(),
            torch.polar(torch.ones_like(angles), angles),
        )
        return [torch.view_as_real(pairs * each).flatten(3).type_as(x) for each in turns]


def test_a_complex_rotary_embedding_keeps_its_length_dynamic():
    calls, length = [(torch.randn(2, n, 3, 8), torch.randperm(n)) for n in (5, 9)], Dim("n", max=15)
    assert_one_engine(Rotary(), *calls, dynamic_shapes=({1: length}, {0: length}))


def test_other_complex_arithmetic_at_a_dynamic_length():
    def model(x, y):
        a, b = torch.view_as_complex(x), torch.complex(y, y + 1)
        z = torch.cat([a / b - 2j, (a * 0.5).exp() + y])
        return z.abs(), z.sum(0).real, z.imag, (a * b)[1:]

    calls, n = [(torch.randn(n, 3, 2), torch.rand(n, 3)) for n in (4, 6)], {0: Dim("n", min=3, max=8)}
    with trtparity.enabled(), without_gpu() as partitions:
        module = compiling.compile_program(export(model, calls[0], (n, n)), calls[0], {"min_block_size": 1})
    assert len(partitions) == 1
    for args in calls:
        torch.testing.assert_close(module(*args), model(*args))


class Tied(nn.Module):
    def __init__(self, rows, transposes):
        super().__init__()
        self.table, self.head, self.transposes = nn.Embedding(rows, 64), nn.Linear(64, rows), transposes
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids).tanh()
        return x @ self.table.weight.T if self.transposes else self.head(x)


@pytest.mark.parametrize(("rows", "transposes"), [(8001, False), (8000, True)])
def test_a_tied_table_is_stored_once(rows, transposes):
    model = Tied(rows, transposes).half()
    partition = assert_one_engine(model, (torch.randint(rows, (1, 4)),), tolerance=2e-2)
    assert partition.engine_bytes < 1.5 * model.table.weight.nbytes


@pytest.mark.weekly
def test_max_pooling_with_indices_and_gaps_at_dynamic_sizes():
    def model(x):
        return (
            functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            functional.max_pool2d(x, 2, 1, 1, dilation=2),
            functional.adaptive_max_pool2d(x, (3, 2), return_indices=True),
        )

    calls = [(torch.randint(4, (2, 2, *size)).float(),) for size in ((8, 9), (11, 10))]
    assert_one_engine(model, *calls, dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},), exact=True)


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_the_bias_of_cudas_attention_kernels_is_kept(kernel):
    """Only CUDA has these ops, so the expected values are those of PyTorch's public attention."""
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention")
    x, bias = torch.randn(1, 2, 4, 8), torch.zeros(1, 2, 4, 4)
    bias[..., -1] = bias[:, 1, 2] = -math.inf
    stored, causal = bias.clone(), torch.full((1, 2, 4, 4), -math.inf).triu(1)

    def model(x, bias):
        calls = ((bias, False), (bias, True), (stored, False), (causal, False))
        return [op(x, x, x, each, False, 0.0, is_causal)[0] for each, is_causal in calls]

    module, _ = build(model, (x, bias))
    masks = (bias, bias + causal, stored, causal)
    wanted = [functional.scaled_dot_product_attention(x, x, x, each) for each in masks]
    torch.testing.assert_close(list(module(x, bias)), wanted)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_trainable_bag_keeps_its_last_offset(mode):
    bag = nn.EmbeddingBag(6, 4, mode=mode, include_last_offset=True)
    calls = [(torch.randint(6, (ends[-1],)), torch.tensor(ends)) for ends in ([0, 2, 2, 5], [0, 1, 9])]
    sizes = ({0: Dim.DYNAMIC(max=16)}, {0: Dim.DYNAMIC(max=8)})
    assert_one_engine(bag, *calls, dynamic_shapes=sizes)


def test_a_trainable_bag_takes_weights():
    ids, offsets = torch.randint(6, (5,)), torch.tensor([0, 2, 2])
    assert_one_engine(nn.EmbeddingBag(6, 4, mode="sum"), (ids, offsets, torch.rand(5)))


def test_a_number_from_a_tensor_is_divided_and_raised_in_the_engine():
    calls = [(torch.randn(3), torch.tensor(each)) for each in (4, 0, -4, 5000)]
    assert_one_engine(
        lambda x, i: (x * (i.item() / 4), x * i.item() ** 2, x // i.item(), x % i.item()), *calls
    )


def test_a_uint8_image_is_rearranged_in_the_engine():
    def model(x):
        return x.permute(0, 3, 1, 2).float() / 255, x.flip(3)[:, 1:].half(), x[..., [2, 0]] / 255

    calls = [(torch.randint(256, (batch, 4, 5, 3), dtype=torch.uint8),) for batch in (2, 1)]
    assert_one_engine(model, *calls, dynamic_shapes=({0: Dim("batch", min=1, max=4)},))


TURN = torch.polar(torch.ones(16, 4), torch.arange(64.0).view(16, 4))
WITHOUT_A_FORMULA = {
    "a power": lambda z, x: ((z + x[..., 0]) ** 2).real,
    "beside a cut table": lambda z, x: (z * TURN[: z.shape[0]]).pow(2).imag,
    "an fft": lambda z, x: torch.fft.fft(z * TURN[: z.shape[0]]).abs(),
    "a matmul": lambda z, x: (z @ z.mH).real,
}


@pytest.mark.sweep
@pytest.mark.parametrize("step", WITHOUT_A_FORMULA.values(), ids=list(WITHOUT_A_FORMULA))
def test_any_complex_op_keeps_the_length_dynamic(step):
    options = {"dynamic_shapes": ({0: Dim("length", min=2, max=16)},), "allow_fallback": True}
    report = assert_parity(lambda x: step(torch.view_as_complex(x), x), (torch.randn(5, 4, 2),), **options)
    assert [run.input_shapes[0][0] for run in report.runs] == [5, 2, 16]


def test_a_complex_quotient_of_huge_numbers_is_finite():
    args = tuple(torch.randn(8, dtype=torch.complex64) * 1e20 for _ in range(2))
    assert_parity(lambda a, b: a / b, args, allow_fallback=True)
