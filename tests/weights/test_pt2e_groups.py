"""PT2E's per-channel groups."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # registers the ops
from torch.export import Dim

from tests.support import assert_identical
from tests.weights.models import Holding, varied
from trtparity.testing import assert_parity

ops = torch.ops.quantized_decomposed

# The declared range, the real one, the storage, the zero points' range, and the type in the engine.
CASES = {
    "int4": ((-8, 7), (-8, 7), torch.int8, None, "INT4"),
    "int4_zero_points": ((-8, 7), (-8, 7), torch.int8, (-8, 7), "INT4"),
    "uint4": ((0, 15), (0, 15), torch.uint8, (0, 15), "INT4"),
    "int8_is_not_packed": ((-128, 127), (-128, 127), torch.int8, None, "INT8"),
    "int8_zero_points": ((-128, 127), (-128, 127), torch.int8, (-20, 20), "INT8"),
    "codes_beyond_the_declared_range": ((-8, 7), (-20, 20), torch.int8, None, "INT8"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("declared", "real", "storage", "zeros", "element"), CASES.values(), ids=list(CASES))
def test_weights(declared, real, storage, zeros, element, dtype):
    def layer(x, codes, scales, zero_points=None):
        return (
            x @ ops.dequantize_per_channel_group(codes, scales, zero_points, *declared, storage, 16, dtype).T
        )

    buffers = {
        "codes": torch.randint(real[0], real[1] + 1, (8, 64)).to(storage),
        "scales": torch.rand(8, 4).to(dtype),
    }
    if zeros:
        buffers["zero_points"] = torch.randint(*zeros, (8, 4), dtype=torch.int32)
    model, identity = Holding(layer, **buffers), (torch.eye(64, dtype=dtype),)
    assert assert_parity(model, identity).constants[element] == 8 * 64
    report = assert_parity(model, identity, exact_rounding=True)
    assert (report.runs[0].error, report.constants[element]) == (0, 8 * 64)


def round_trip(x, scales, zero_points, group=16):
    codes = ops.quantize_per_channel_group(x, scales, zero_points, -8, 7, torch.int8, group)
    return ops.dequantize_per_channel_group(codes, scales, zero_points, -8, 7, torch.int8, group, x.dtype)


@pytest.mark.parametrize(("groups", "size"), [(4, 16), (1, 128)], ids=["groups", "group_longer_than_a_row"])
def test_a_float_weight_is_quantized_at_compile_time(groups, size):
    buffers = {"w": varied(8, 64), "s": torch.rand(8, groups), "z": torch.randint(-3, 3, (8, groups)).float()}
    model = Holding(lambda x, w, s, z: x @ round_trip(w, s, z, size).T, **buffers)
    assert assert_parity(model, (torch.eye(64),)).constants["INT4"] == 8 * 64
    report = assert_parity(model, (torch.eye(64),), exact_rounding=True)
    assert (report.runs[0].error, report.constants["INT4"]) == (0, 8 * 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_activations_with_a_dynamic_batch(dtype):
    args = (
        varied(3, 32, dtype=dtype),
        (torch.rand(3, 2) + 0.1).to(dtype),
        torch.randint(-3, 3, (3, 2)).to(dtype),
    )
    sizes = [{0: Dim("rows", max=8)}] * 3
    assert_identical(lambda x, s, z: round_trip(x, s, z), args, dynamic_shapes=sizes)
