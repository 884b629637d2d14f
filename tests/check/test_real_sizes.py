"""What keeps a check of a large model cheap, and that it still finds faults and leaves the model alone."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtparity
from tests.allocations import largest_tensors
from tests.check.faults import aten, check, linear_then
from trtparity.checking.running.convolutions import SharedConvolutions
from trtparity.checking.running.cuda_kernels import CudaKernels
from trtparity.checking.running.source import Source
from trtparity.checking.verdict.compare import distance, identical
from trtparity.checking.verdict.shadow import Segment
from trtparity.checking.verdict.spread import Eager
from trtparity.graph.borrowing import borrowed
from trtparity.quant import dequantize, quantize

ROWS, COLUMNS = 2100, 1024
"""Three slices, of which the last is short."""


def whole(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).half()


MATMULS = {
    "linear": lambda w: (F.linear, whole(2, 3, COLUMNS), w, whole(ROWS)),
    "large input": lambda w: (F.linear, w, whole(3, COLUMNS), whole(3)),
    "whole addend": lambda w: (torch.addmm, whole(ROWS, 3), w, whole(COLUMNS, 3)),
    "batched": lambda w: (torch.baddbmm, whole(2, 3, 1), whole(2, 3, 512), w.view(2, 512, ROWS)),
}


@pytest.mark.parametrize("case", MATMULS)
def test_eagers_large_matmul_is_widened_in_slices(case):
    op, *args = MATMULS[case](whole(ROWS, COLUMNS))
    with largest_tensors() as largest, CudaKernels():
        got = op(*args)
    assert torch.equal(got, op(*(each.float() for each in args)).half())
    assert 0 < largest[torch.float32] <= 2**20


SUMS = {
    "log_softmax": lambda x: x.log_softmax(0),
    "softmax": lambda x: x.view(-1, 2).softmax(0),
    "prod": lambda x: x[:4000].prod(),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x.view(1, 2, 200, 350), (2, 1, 1)),
    "avg_pool3d": lambda x: F.avg_pool3d(x.view(1, 2, 200, 350), 2),
    "nll_loss": lambda x: F.nll_loss(x[:, None], torch.zeros(len(x)).long()),
    "embedding_bag": lambda x: F.embedding_bag(torch.arange(len(x))[None], x[:, None] - 1),
    "grid_sample": lambda x: F.grid_sample(
        x.view(1, 1, 2, -1), x[:8].view(1, 2, 2, 2) - 1, align_corners=True
    ),
    "fold": lambda x: F.fold(x[:10000].view(1, 100, 100), 19, 10),
    "conv_transpose": lambda x: F.conv_transpose1d(x[:500].view(1, 1, -1), x[:300].view(1, 1, -1)),
}


@pytest.mark.parametrize("case", SUMS)
def test_eager_rounds_a_16_bit_sum_once(case):
    x = (1 + torch.randn(140_000) / 100).half()
    with CudaKernels():
        got = SUMS[case](x)
    torch.testing.assert_close(got, SUMS[case](x.float()).half(), rtol=0, atol=0)


def test_a_long_log_softmax_in_fp16_is_no_false_alarm():
    report = check(lambda x: x.log_softmax(-1), (torch.randn(1, 140_001) / 100).half())
    assert (report.ok, report.compared, report.first_overflow) == (True, "outputs", None), report


@pytest.mark.parametrize("scales", [(1, 1), (ROWS, COLUMNS // 32), (ROWS // 100, 1)], ids=str)
def test_a_large_weight_is_quantized_and_dequantized_in_slices(scales):
    x, scale = torch.randn(ROWS, COLUMNS).half(), (torch.rand(scales) / 50 + 0.01).half()
    zero_point = torch.randint(-9, 9, scales, dtype=torch.int8)
    step, zero = (
        F.interpolate(each.float()[None, None], x.shape, mode="nearest-exact")[0, 0]
        for each in (scale, zero_point)
    )
    codes = quantize(x, scale, zero_point)
    assert torch.equal(codes, ((x.float() / step).round() + zero).clamp(-128, 127).to(torch.int8))
    values = dequantize(codes, scale, zero_point, dtype=torch.float16)
    assert torch.equal(values, ((codes - zero) * step).half())
    with CudaKernels():
        cast = codes.half()
    assert torch.equal(cast, codes.half())


def test_a_fault_in_the_last_slice_of_a_weight_is_found(register):
    model, x = nn.Linear(COLUMNS, ROWS).half(), torch.randn(16, COLUMNS).half()
    factors = torch.ones(1, ROWS).half()
    register(
        trtparity.converter(aten.linear.default),
        linear_then(lambda net, y, name: net.binary("PROD", y, net.tensor(factors))),
    )
    assert check(model, x)
    factors[0, -1] = 1.008
    assert check(model, x).differences[0].index[1] == ROWS - 1


def test_one_changed_bit_shows_in_any_layout():
    x = torch.randn(3, 5, 9001).half()
    for view in (lambda x: x, lambda x: x.permute(2, 0, 1), lambda x: x[1:], lambda x: x[:2, :4, 1:]):
        other = x.clone()
        assert identical(view(x), view(other))
        view(other)[-1, -1, -1] *= 1.001
        assert not identical(view(x), view(other))


class Writes(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.by_data, self.by_view = (nn.Parameter(torch.ones(2**18)) for _ in range(3))
        self.register_buffer("codes", torch.ones(2**20, dtype=torch.int8))
        self.fixed = (torch.ones(2**17, dtype=torch.int64),)

    def forward(self):
        self.by_data.data.mul_(2)
        torch._foreach_add_([self.by_view[-3:]], 1)
        torch.add(self.codes, 1, out=self.codes)
        self.fixed[0].numpy()[0] = 2
        return [self.read, self.by_data, self.by_view, self.codes, *self.fixed]


def test_a_weight_is_lent_without_a_copy_and_writes_to_it_are_undone():
    model = Writes()
    tensors = [*model.parameters(), model.codes, *model.fixed]
    with pytest.raises(KeyboardInterrupt), borrowed([model]), torch.no_grad():  # noqa: PT012
        lent = model()
        assert [each.max() for each in lent] == [1, 2, 2, 2, 2]
        assert lent[0].data_ptr() == tensors[0].data_ptr()
        raise KeyboardInterrupt
    assert all((each == 1).all() for each in tensors)
    assert [each._version for each in model.parameters()] == [0, 0, 0]


def test_a_check_leaves_large_integer_state_as_it_was():
    class Counts(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(2**18, dtype=torch.int32), persistent=False)

        def forward(self, x):
            return x + self.counts.add_(1)[:4]

    model = Counts()
    assert check(model, torch.ones(4))
    assert not model.counts.any()


def test_the_error_of_a_large_result_is_that_of_all_its_slices():
    wanted = torch.randn(1, ROWS, COLUMNS).half()
    got = wanted.clone()
    got[0, -1] *= 2
    got[0, 0] += 1
    exact = (got.double() - wanted.double()).norm() / wanted.double().norm()
    assert distance(got, wanted) == pytest.approx(float(exact), rel=1e-3)


def one_value(y, net, size):
    """In the last slice. It is small beside the tensor, and large beside the value's own terms."""
    return net.binary(
        "SUM", y, net.tensor(torch.zeros(tuple(y.shape)).to(size.dtype).put_(torch.tensor(-1), size))
    )


def one_channel(y, net, size):
    return net.binary(
        "PROD", y, net.tensor(torch.ones(1, 8, 1, 1).to(size.dtype).put_(torch.tensor(5), 1 + size))
    )


@pytest.mark.parametrize(
    ("dtype", "fault", "size"),
    [
        (torch.float32, one_channel, 2e-4),
        (torch.float32, one_value, 1e-3),
        (torch.float16, one_channel, 8e-3),
        (torch.float16, one_value, 5e-2),
    ],
)
def test_a_large_norm_passes_without_float64_and_a_small_fault_in_it_does_not(register, dtype, fault, size):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1))
    nn.init.normal_(model[1].running_mean, 0, 0.3), nn.init.normal_(model[1].bias, 0, 0.3)
    model, x = model.to(dtype).eval(), torch.randn(1, 2, 190, 190).to(dtype)
    norm, planted = copy.deepcopy(model[1]).float(), [torch.tensor(0, dtype=dtype)]
    scale = (norm.weight / (norm.running_var + norm.eps).sqrt()).detach()
    shift = norm.bias.detach() - norm.running_mean * scale

    def convert(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        y = net.binary("PROD", args[0], net.tensor(scale.to(dtype).view(1, 8, 1, 1)))
        y = net.binary("SUM", y, net.tensor(shift.to(dtype).view(1, 8, 1, 1)))
        return fault(y, net, planted[0]), None, None

    register(trtparity.converter(aten._native_batch_norm_legit_no_training.default), convert)
    with mock.patch.object(Segment, "exact", autospec=True, side_effect=Segment.exact) as exact:
        assert check(model, x)
    assert not any("batch_norm" in str(call.args[0].steps) for call in exact.call_args_list)
    planted[0] += size
    assert "batch_norm" in check(model, x).first_divergence.op


@pytest.mark.parametrize("fault", ["none", "input", "weight", "bias", "padding"])
def test_eager_takes_over_the_evaluators_convolution_only_for_equal_arguments(fault):
    x, weight, bias = torch.randn(1, 4, 130, 130), torch.randn(4, 4, 3, 3), torch.randn(4)
    convolutions = SharedConvolutions(torch.export.export(nn.Conv2d(4, 4, 3), (x,)).graph.nodes)
    given = {"input": x, "weight": weight, "bias": bias, "padding": 1}
    other = copy.deepcopy(given)
    if fault == "padding":
        other["padding"] = 0
    elif fault != "none":
        other[fault].view(-1)[-1] += 1
    with convolutions.on():
        first, second = F.conv2d(**given), F.conv2d(**other)
    assert torch.equal(second, F.conv2d(**other))
    assert (first.data_ptr() == second.data_ptr()) == (fault == "none")


def test_a_model_that_draws_its_values_once_is_called_random():
    class Draws(nn.Module):
        noise = None

        def forward(self, x):
            if self.noise is None:
                self.noise = torch.from_numpy(np.random.default_rng().random(4, np.float32))
            return x + self.noise

    assert "two eager runs" in check(Draws(), torch.randn(4)).failures[0].message


def test_reruns_that_start_from_a_large_chosen_value_give_the_spread_after_it():
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64, bias=False)).half()
    x = torch.randn(1024, 64).half()
    source = Source(torch.export.export(model, (x,)).module(), {}.__getitem__)
    with torch.no_grad():
        chosen = torch.randn(1024, 64).half()
        right = model[2]((chosen.float() * (1 + 2**-11 * torch.randn(1024, 64).sign())).half())
    eager = Eager(source, [x], {}, {source.nodes["tanh"]: chosen})
    with mock.patch.object(source, "compute", side_effect=source.compute) as compute:
        comparison = eager.compare({"output 0": right})
    names = [call.args[0].name for call in compute.call_args_list]
    assert (comparison.differences, names.count("linear"), names.count("linear_1") > 1) == ([], 1, True)
    right[-1, -1] += 0.05
    assert eager.compare({"output 0": right}).differences[0].index == [1023, 63]
