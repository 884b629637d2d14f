"""No network has a form that Torch-TensorRT 2.15 says TensorRT gets wrong."""

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

from tests.support import assert_identical, build, layers
from trtparity._host import releases
from trtparity._host.builder.layers import inputs_of, layer_type, layers_of
from trtparity._host.loading import tensorrt
from trtparity.reference.bindings import typed_layers

aten = torch.ops.aten


@pytest.fixture
def affected(monkeypatch):
    """Takes this TensorRT for one that has the faults."""
    monkeypatch.setattr(releases, "has_tensorrt", lambda **_: True)


def test_no_and_or_or_has_a_0d_or_broadcast_constant_operand():
    never, always = torch.zeros(3, dtype=torch.bool), torch.ones(1, 1, dtype=torch.bool)

    def model(x, flag):
        numbers = x & False, x | True, x & True, x | False, aten.bitwise_and(False, x)
        constants = x & never, always | x, x.logical_and(always), x.float().logical_or(never)
        return *numbers, *constants, x & flag, flag | x, x.logical_or(flag), flag & ~flag

    x, shapes = torch.rand(4, 3) > 0.5, ({0: Dim("rows", max=9)}, None)
    module, partition = build(model, (x, torch.tensor(True)), dynamic_shapes=shapes)
    for flag in map(torch.tensor, (True, False)):
        torch.testing.assert_close(module(x, flag), model(x, flag))
    operations = {each.op.name for kind, each in typed_layers(partition.network) if kind == "ELEMENTWISE"}
    assert "SUM" in operations
    assert operations.isdisjoint({"AND", "OR"})


def test_no_softmax_is_over_one_element():
    def model(x, w):
        return x.softmax(-1) @ w, x[0, 0].softmax(0)

    x = torch.tensor([[-3.0], [torch.inf], [-torch.inf], [torch.nan]])
    assert "SOFTMAX" not in layers(assert_identical(model, (x, torch.randn(1, 2))))


def attention_layers(partition):
    return sum("ATTENTION" in layer_type(each) for each in layers_of(partition.network))


def test_no_attention_layer_has_a_constant_16_bit_key():
    key = torch.randn(1, 2, 8, 16).half()

    def model(query, value):
        repeated = key[:, :, None].expand(1, 2, 2, 8, 16).reshape(1, 4, 8, 16)
        values = value[:, :, None].expand(1, 2, 2, 8, 16).reshape(1, 4, 8, 16)
        one_token = (query @ repeated.mT).softmax(-1) @ values
        return one_token, functional.scaled_dot_product_attention(query[:, :2], key.mT.mT, value)

    args = torch.randn(1, 4, 1, 16).half() / 4, torch.randn(1, 2, 8, 16).half()
    module, partition = build(model, args)
    torch.testing.assert_close(module(*args), model(*args), rtol=0, atol=4e-3)
    assert not attention_layers(partition)


@pytest.mark.usefixtures("affected")
def test_no_attention_layer_reads_widened_operands_from_tensorrt_11_4_on():
    def model(x, mask):
        return functional.scaled_dot_product_attention(x, x, x, mask)

    args = torch.randn(1, 2, 8, 16).half(), torch.randn(8, 8)
    module, partition = build(model, args)
    torch.testing.assert_close(module(*args), model(*args), rtol=0, atol=4e-3)
    assert not attention_layers(partition)


class Detr(torch.nn.Module):
    """Its query and key share a positional term, which the value lacks."""

    def __init__(self, heads, by_matmuls=False):
        super().__init__()
        self.attention, self.by_matmuls = torch.nn.MultiheadAttention(16 * heads, heads), by_matmuls

    def forward(self, x, position):
        if not self.by_matmuls:
            return self.attention(x + position, x + position, x)[0]
        query, value = (each.view(x.shape[0], -1, 16).transpose(0, 1) for each in (x + position, x * 2))
        return (query @ query.mT / 4).softmax(-1) @ value


def swaps_of_merged_heads(partition, merged):
    shuffles = (each for kind, each in typed_layers(partition.network) if kind == "SHUFFLE")
    return [
        each
        for each in shuffles
        if tuple(inputs_of(each)[0].shape)[1:] == (merged, 16)
        and [1, 0, 2] in (list(each.first_transpose)[:3], list(each.second_transpose)[:3])
    ]


@pytest.mark.usefixtures("affected")
@pytest.mark.parametrize("by_matmuls", [False, True])
def test_batch_and_heads_stay_apart_while_they_are_swapped(by_matmuls, monkeypatch):
    model, args = Detr(2, by_matmuls).half().eval(), tuple(torch.randn(2, 5, 3, 32).half() / 2)
    shapes = [{0: Dim("length", min=2, max=9)}] * 2
    module, partition = build(model, args, dynamic_shapes=shapes)
    torch.testing.assert_close(module(*args), model(*args), rtol=0, atol=4e-3)
    assert not swaps_of_merged_heads(partition, 6)
    if by_matmuls:  # which shows that the search finds them
        monkeypatch.setattr(releases, "has_tensorrt", lambda **_: False)
        assert swaps_of_merged_heads(build(model, args)[1], 6)


@pytest.mark.convolution
@pytest.mark.parametrize("heads", [1, 2])
def test_tensorrt_rtx_1_7_plans_no_kernel_on_merged_heads(heads):
    if not releases.is_rtx() or not tensorrt().__version__.startswith("1.7."):
        pytest.skip("the fault was reported for TensorRT-RTX 1.7")
    model, args = Detr(heads).half().eval(), tuple(torch.randn(2, 40, 3, 16 * heads).half())
    module, partition = build(model, args)
    torch.testing.assert_close(module(*args), model(*args), rtol=0, atol=4e-3)
    is_fused = any("_mha" in each.name for each in partition.plan.kernels)
    assert is_fused == (heads > 1)
    assert not is_fused or not swaps_of_merged_heads(partition, 3 * heads)
