"""FBGEMM's MX4."""

import io

import fbgemm_gpu.quantize  # noqa: F401  registers the ops
import ml_dtypes
import numpy as np
import pytest
import torch
from fbgemm_gpu import quantize_utils
from fbgemm_gpu.quantize_utils import fp32_to_mx4, mx4_to_fp32
from torch.export import Dim

import trtparity
from tests.support import build
from tests.weights.models import Holding, assert_same, reasons, run, varied
from trtparity.testing import assert_parity

STORAGES = [torch.uint8, torch.int8]


def pack(x, mode=None, group=32):
    return torch.ops.fbgemm.quantize_mx(x, 8, 2, 3, 6.0, group, mode)


def unpack(packed, group=32):
    return torch.ops.fbgemm.dequantize_mx(packed, group)


def prepared(function, **buffers):
    return trtparity.prepare(Holding(function, **buffers))


def groups(exponents):
    """For each exponent, a group with all 16 codes in both nibbles."""
    codes = torch.arange(16) + 16 * torch.arange(15, -1, -1)
    return torch.cat([codes.expand(len(exponents), 16), torch.tensor(exponents)[:, None]], 1).to(torch.uint8)


def decoded_as_constant(packed):
    model = prepared(lambda x, packed: unpack(packed) * x, packed=packed)
    return run(model, torch.ones(1))[0]


def decoded_as_input(packed):
    return run(prepared(unpack), packed)[0]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("decoded", [decoded_as_constant, decoded_as_input])
@pytest.mark.parametrize("exponents", [range(255), range(1, 254)], ids=["all", "normal"])
def test_every_code_and_exponent(exponents, decoded, storage):
    packed = groups(exponents).view(storage)
    assert_same(decoded(packed), unpack(packed))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("decoded", [decoded_as_constant, decoded_as_input])
def test_exponent_255_is_nan(decoded, storage):
    packed = groups([128, 255]).numpy()
    codes = (
        np.stack([packed[:, :16] & 15, packed[:, :16] >> 4], -1).reshape(2, 32).view(ml_dtypes.float4_e2m1fn)
    )
    wanted = codes.astype(np.float32) * packed[:, 16:].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert_same(decoded(torch.from_numpy(packed).view(storage)), torch.from_numpy(wanted))


@pytest.mark.parametrize("shape", [(8, 64), (512,), (2, 4, 64)])
def test_a_constant_is_fp4_with_e8m0_scales(shape):
    model = prepared(lambda x, packed: x @ unpack(packed).view(8, 64).T, packed=pack(varied(*shape)))
    report = assert_parity(model, (torch.eye(64),))
    assert report.constants == {"FP4": 512, "E8M0": 16}
    assert {node.outcome for node in report.nodes if "dequantize" in node.op} == {"native"}


def test_a_float_weight_that_the_model_packs():
    model = prepared(lambda x, weight: x @ unpack(pack(weight)).T, weight=varied(8, 64))
    assert assert_parity(model, (torch.eye(64),)).constants == {"FP4": 512, "E8M0": 16}


def test_the_helper_on_a_constant_needs_no_prepare():
    model = Holding(lambda x, packed: x @ mx4_to_fp32(packed).T, packed=pack(varied(8, 64)))
    assert assert_parity(model, (torch.eye(64),)).constants == {"FP4": 512, "E8M0": 16}


def hard_groups():
    """Largest values at and beside each mode's steps, and elements at every tie."""
    steps = torch.tensor([1.0, 2**0.5, 1.5, 1.75])[:, None] * torch.arange(-126.0, 127).exp2()
    nudges = torch.tensor([-40, -9, -2, -1, 0, 1, 2, 9, 40], dtype=torch.int32)
    largest = (steps.view(torch.int32).flatten()[:, None] + nudges).view(torch.float32).flatten()
    fractions = torch.cat([torch.arange(16) / 16, -torch.arange(15) / 16])
    x = torch.cat(
        [largest[:, None], largest.log2().floor().exp2()[:, None].clamp(max=largest[:, None]) * fractions], 1
    )
    return torch.cat([x, torch.zeros(1, 32), varied(64, 32)])


@pytest.mark.parametrize("mode", [None, 0, 1, 2, 4])
def test_packing_gives_fbgemms_bytes(mode):
    model, x = prepared(lambda x: pack(x, mode)), hard_groups()
    assert_same(model(x), pack(x, mode))
    assert_same(run(model, x)[0], pack(x, mode))


def test_a_short_last_group():
    (packed, values), _ = run(prepared(lambda x: (packed := pack(x), unpack(packed))), torch.ones(33))
    assert packed.shape == (34,)
    assert_same(packed, pack(torch.ones(33)))
    assert values.tolist() == [1.0] * 33 + [0.0] * 31


@pytest.mark.parametrize("group", [32, 16])
def test_a_round_trip_with_dynamic_leading_sizes(group):
    def round_trip(x):
        return unpack(pack(x, group=group), group)

    x, sizes = varied(2, 3, 1, 40), ({0: Dim("b", max=4), 1: Dim("s", max=5)},)
    assert_same(prepared(round_trip)(x), round_trip(x))
    assert {run.error for run in assert_parity(prepared(round_trip), (x,), dynamic_shapes=sizes).runs} == {0}


@pytest.mark.parametrize(
    ("function", "make", "size"),
    [
        (unpack, lambda n: pack(varied(32 * n)), 17 * Dim("groups", max=8)),
        (pack, lambda n: varied(13 * n), Dim("n", min=2, max=200)),
    ],
    ids=["unpack", "pack"],
)
def test_a_dynamic_length(function, make, size):
    module, _ = build(prepared(function), (make(3),), dynamic_shapes=({0: size},))
    for data in map(make, (1, 2, 8)):
        assert_same(module(data), function(data))


def test_int8_viewed_as_bytes():
    packed = groups([1, 128, 200]).view(torch.int8)
    assert_same(run(prepared(lambda x: unpack(x.view(torch.uint8))), packed)[0], unpack(packed))


def test_the_helpers_convert_after_prepare():
    def round_trip(x):
        return mx4_to_fp32(fp32_to_mx4(x))

    x = varied(2, 64)
    assert_same(run(prepared(round_trip), x)[0], round_trip(x))


@pytest.mark.parametrize("function", [unpack, mx4_to_fp32])
def test_the_report_asks_for_prepare(function):
    prepared(function)(groups([127]))  # which must leave no trace in the process
    assert "trtparity.prepare(model)" in str(trtparity.check(Holding(function), (groups([127]),)))


def test_a_failed_export_leaves_fbgemm_as_it_was():
    before = quantize_utils.py_dequantize_mx4
    with pytest.raises(ZeroDivisionError):
        torch.export.export(prepared(lambda x: 1 / 0), (torch.ones(1),))
    assert quantize_utils.py_dequantize_mx4 is before


def test_stochastic_rounding_is_refused():
    model = prepared(lambda x: unpack(pack(x, 3)))
    report = assert_parity(model, (torch.ones(2, 32),), allow_fallback=True)
    assert "random numbers" in reasons(report)


BAD = {
    "length": (unpack, torch.zeros(18, dtype=torch.uint8), "18 bytes.*17 bytes"),
    "floats_as_bytes": (unpack, torch.zeros(17), "uint8 or int8"),
    "odd_group": (lambda x: pack(x, group=7), torch.zeros(14), "even size"),
    "halves": (pack, torch.zeros(32).half(), "cast it to float32"),
    "mode": (lambda x: pack(x, 9), torch.zeros(32), "no rounding mode"),
}


@pytest.mark.parametrize(("function", "x", "message"), BAD.values(), ids=list(BAD))
def test_bad_input(function, x, message):
    with pytest.raises(ValueError, match=message):
        prepared(function)(x)
    with pytest.raises(ValueError, match=message):
        torch.export.export(prepared(function), (x,))


def test_a_saved_program_holds_no_fbgemm_op():
    packed, file = groups([120, 130]), io.BytesIO()
    torch.export.save(torch.export.export(prepared(unpack), (packed,)), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert not any("fbgemm" in str(node.target) for node in program.graph.nodes)
    assert_same(run(program, packed)[0], unpack(packed))


def test_an_empty_tensor_keeps_its_shape_as_in_fbgemm():
    x = torch.ones(0, 40)
    for function in (pack, lambda x: unpack(pack(x))):
        assert_same(prepared(function)(x), function(x))
