"""Norms on a batch's own statistics, in 16 bits, and with operands of two types."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

from tests.models.comparing import assert_one_engine
from tests.support import build


class Each(nn.ModuleList):
    def forward(self, x):
        return [module(x) for module in self]


def trained(model):
    with torch.no_grad():
        for each in (*model.parameters(), *model.buffers()):
            each += torch.rand(each.shape).to(each.dtype) / 4 if each.is_floating_point() else 0
    return model.eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_batch_norm_uses_the_statistics_of_each_batch(dtype):
    norms = Each(nn.BatchNorm1d(3, affine=affine, track_running_stats=False) for affine in (True, False))
    calls = [(torch.randn(batch, 3, length).to(dtype) * 10 + 25,) for batch, length in ((2, 4), (5, 3))]
    sizes = ({0: Dim("batch", max=8), 2: Dim("length", max=8)},)
    assert_one_engine(trained(norms).to(dtype), *calls, dynamic_shapes=sizes, tolerance=2e-3)


def test_16_bit_statistics_that_no_scale_and_shift_can_hold():
    norms = Each(nn.BatchNorm2d(1, eps=1e-8, affine=affine) for affine in (True, True, False))
    norms[0].running_var.zero_()
    norms[0].running_mean.fill_(999)
    norms[1].running_mean.fill_(1000)
    norms[1].running_var.fill_(0.3)
    assert_one_engine(
        norms.half().eval(), (torch.tensor([999, 999.5, 1000, 1001]).half().view(1, 1, 2, 2),), tolerance=1e-3
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_any_norm_takes_float32_parameters_beside_16_bits(dtype):
    norms = trained(
        Each(
            [
                *(nn.BatchNorm2d(4), nn.LayerNorm(6), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
                nn.InstanceNorm2d(4, track_running_stats=True),
            ]
        )
    )
    x = torch.randn(2, 4, 3, 6).to(dtype)
    assert_one_engine(norms, (x,), tolerance=2 * torch.finfo(dtype).eps)


def test_a_resnet_under_autocast_has_no_more_kernels_than_in_fp16():
    from torchvision.models.resnet import BasicBlock

    class Autocast(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.float16):
                return super().forward(x)

    blocks, x = trained(Autocast(BasicBlock(16, 16), BasicBlock(16, 16))), torch.randn(1, 16, 8, 8).half() / 8
    mixed = assert_one_engine(blocks, (x,), tolerance=2e-2)
    assert len(mixed.plan.kernels) <= len(build(blocks.half(), (x,))[1].plan.kernels)


def test_16_bit_variances_over_a_dynamic_axis():
    def model(x):
        return x.var((2, 3)), x.std(2, keepdim=True), torch.var_mean(x, 2), functional.normalize(x, dim=2)

    calls = [(torch.randn(2, 3, height, 4).half(),) for height in (5, 7)]
    assert_one_engine(model, *calls, dynamic_shapes=({2: Dim("height", min=2, max=8)},), tolerance=2e-3)


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_fused_rms_norm"), reason="this PyTorch has no such op")
def test_cudas_rms_norm_squares_in_float32():
    weight, x = torch.rand(4).half(), torch.tensor([[300, -400, 500, 1], [1e-3, 2e-3, 0, 1e-3]]).half()
    module, _ = build(lambda x: torch.ops.aten._fused_rms_norm(x, [4], weight, None)[0], (x,))
    torch.testing.assert_close(module(x), functional.rms_norm(x, [4], weight))


@torch.no_grad()
def test_norms_in_training_mode_update_their_statistics():
    norms = Each([nn.InstanceNorm1d(3, track_running_stats=True), nn.BatchNorm1d(3)])
    twin, x = copy.deepcopy(norms), torch.randn(2, 3, 5) + 2
    module, _ = build(norms, (x,))
    for _call in range(2):
        torch.testing.assert_close(list(module(x)), twin(x))
    running = {name: each for name, each in twin.named_buffers() if "running" in name}
    torch.testing.assert_close({name: module.get_buffer(name) for name in running}, running)
