"""Saved programs name our ops, their arguments and their strings. Those may only be added to."""

import pytest
import torch

import trtparity

RELEASED = {
    "quantize": "Tensor x, Tensor scale, Tensor? zero_point, str format, float qmin, float qmax, "
    "str rounding",
    "dequantize": "Tensor codes, Tensor scale, Tensor? zero_point, str format, ScalarType dtype, bool divide",
    "round_to_blocks": "Tensor x, Tensor? outer_scale, str format, int block, str rule",
    "quantize_mx4": "Tensor x, int group, int mode",
    "dequantize_mx4": "Tensor packed, int group",
    "write_cache": "Tensor cache, Tensor new, Tensor starts",
    "in_range": "Tensor index, SymInt size, bool from_the_end",
    "attend": "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? lengths, float scale",
}


@pytest.mark.parametrize("name", RELEASED)
def test_the_schema_keeps_its_arguments(name):
    released = torch._C.parse_schema(f"trtparity::{name}({RELEASED[name]}) -> Tensor")
    assert getattr(torch.ops.trtparity, name).default._schema.is_backward_compatible_with(released)


def test_a_stored_rounding_rule_keeps_its_meaning():
    x, scale, zero_point = torch.tensor([0.25, 0.75, -9.0]), torch.tensor([0.5]), torch.tensor([1])
    rule = "float32,reciprocal,even,before,integer"
    codes = torch.ops.trtparity.quantize(x, scale, zero_point, "int8", -8.0, 7.0, rule)
    assert codes.tolist() == (x / scale + zero_point).round().clamp(-8, 7).tolist()
    assert str(trtparity.Rounding()) == "float32,divide,even,after,format"
