"""Calibrated programs compile to one engine that computes what they compute."""

import pytest
import torch
from torch import nn

import trtparity
from tests.ptq.graphs import Net, residual_cnn
from trtparity import ptq


def assert_one_engine(program, *args, **settings):
    report = trtparity.check(program, args, min_block_size=1, **settings)
    assert report.ok, str(report)
    assert report.engines == 1
    assert all(node.outcome != "refused" for node in report.nodes), str(report)
    return report


@pytest.mark.convolution
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_residual_cnn(format):
    x = torch.randn(2, 3, 16, 16)
    assert_one_engine(ptq.quantize(residual_cnn(), [x], format=format), x)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_linear_layers_with_an_outlier_channel_shrink(format):
    model, x = (
        nn.Sequential(nn.Linear(512, 1024), nn.GELU(), nn.Linear(1024, 512)).eval(),
        torch.randn(16, 512),
    )
    x[:, 3] *= 100
    report = assert_one_engine(ptq.quantize(model, [x], format=format), x)
    assert report.engine_bytes < 0.5 * sum(weight.nbytes for weight in model.parameters())


def test_attention_may_be_decomposed_into_other_strides():
    def forward(m, x):
        query, key, value = (each.view(2, 5, 2, 8).transpose(1, 2) for each in m.first(x).chunk(3, -1))
        heads = nn.functional.scaled_dot_product_attention(query, key, value)
        return m.last(heads.transpose(1, 2).contiguous().reshape(2, 5, 16))

    model, x = Net(forward, first=nn.Linear(16, 48), last=nn.Linear(16, 16)), torch.randn(2, 5, 16)
    assert_one_engine(ptq.quantize(model, [x]), x, decompose_attention=True)


@pytest.mark.convolution
def test_a_completed_group():
    def forward(m, x):
        x = trtparity.dequantize(trtparity.quantize(x, m.scale), m.scale)
        return trtparity.dequantize(trtparity.quantize(m.conv(x).relu(), m.scale), m.scale)

    model = Net(forward, conv=nn.Conv2d(16, 16, 3), scale=nn.Buffer(torch.full((1, 1, 1, 1), 0.03)))
    x = torch.randn(2, 16, 8, 8)
    assert_one_engine(ptq.complete_groups(torch.export.export(model, (x,))), x)


@pytest.mark.parametrize("is_tied", [False, True], ids=["alone", "tied"])
@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_an_embedding_table_stays_narrow(format, is_tied):
    model = nn.Sequential(nn.Embedding(8192, 128), nn.Linear(128, 8192 if is_tied else 8, bias=False))
    if is_tied:
        model[1].weight = model[0].weight
    ids, table = torch.randint(8192, (2, 5)), model[0].weight
    report = assert_one_engine(ptq.quantize(model, [ids], format=format, embeddings=True), ids)
    assert report.constants["FLOAT"] < table.numel() / 16
    assert report.bytes_moved < (0.8 if is_tied else 0.3) * table.nbytes
    assert not report.warnings
    assert report.constants["INT8"] < 1.1 * table.numel()
