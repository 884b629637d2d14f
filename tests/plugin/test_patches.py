"""Each step of a wrapper takes effect, and what trtparity reads of other packages' private state is there."""

import torch

import trtparity
from tests.support import assert_identical, layers
from trtparity._host.builder.layers import inputs_of, layer_type, layers_of


def test_an_fp16_matmul_accumulates_in_fp32():
    x = torch.arange(16.0).view(4, 4).half()
    network = assert_identical(lambda x: x @ x, (x,)).network
    (matmul,) = (each for each in layers_of(network) if layer_type(each) == "MATRIX_MULTIPLY")
    assert [each.dtype.name for each in inputs_of(matmul)] == ["FLOAT", "FLOAT"]


def test_a_quantized_network_expands_no_operand():
    def model(codes, bias):
        return trtparity.dequantize(codes, torch.ones(1, 1)) + bias

    codes = torch.arange(16, dtype=torch.int8).view(4, 4)
    assert layers(assert_identical(model, (codes, torch.arange(4.0))))["SLICE"] == 0
