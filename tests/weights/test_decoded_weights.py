"""Weights that a model decodes with its own code."""

import pytest
import torch
from torch.nn import functional

import trtparity
from tests.weights.models import Holding
from trtparity.testing import assert_parity

IDENTITY = (torch.eye(64),)


def codes(lowest, highest, dtype, *shape):
    return torch.randint(lowest, highest + 1, shape or (32, 64)).to(dtype)


def nibbles_of(words):
    return torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], -1).flatten(1)


def swapped(packed):
    return torch.stack([packed >> 4, packed & 15], -1).flatten(1).float() - 8


CASES = {
    "scale_first": (lambda q, s: s[:, :1] * q, (-128, 127, torch.int8), "INT8"),
    "number_as_scale": (lambda q, s: q.float() * 0.037, (-128, 127, torch.int8), "INT8"),
    "divided": (lambda q, s: q.float() / s[:, :1], (-128, 127, torch.int8), "INT8"),
    "small_int8_stays_int8": (lambda q, s: q.float() * s[:, :1], (-3, 3, torch.int8), "INT8"),
    "unsigned": (lambda q, s: q.float() * s[:, :1], (0, 255, torch.uint8), "INT8"),
    "zero_points": (
        lambda q, s: (q.float() - (s[:, :1] * 200).round()) * s[:, 1:],
        (0, 255, torch.uint8),
        "INT8",
    ),
    "minimum_added": (lambda q, s: q.float() * s[:, :1] + s[:, 1:], (-128, 127, torch.int8), "INT8"),
    "repeated_scale": (lambda q, s: q.float() * s.repeat_interleave(32, 1), (-128, 127, torch.int8), "INT8"),
    "joined": (
        lambda q, s: torch.cat([q[:8] * s[:8, :1], q[8:] * s[8:, 1:]]),
        (-128, 127, torch.int8),
        "INT8",
    ),
    "high_nibble_first": (lambda q, s: swapped(q) * s[:, :1], (0, 255, torch.uint8, 32, 32), "INT4"),
    "nibbles_in_int32": (
        lambda q, s: nibbles_of(q) * s[:, :1],
        (-(2**31), 2**31 - 1, torch.int32, 32, 8),
        "INT4",
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize(("decode", "stored", "element"), CASES.values(), ids=list(CASES))
def test_codes_are_recognised_by_value(decode, stored, element):
    model = Holding(lambda x, q, s: x @ decode(q, s).T, q=codes(*stored), s=torch.rand(32, 2) + 0.1)
    assert assert_parity(model, IDENTITY).constants[element] == 32 * 64
    report = assert_parity(model, IDENTITY, exact_rounding=True)
    assert (report.runs[0].error, report.constants[element]) == (0, 32 * 64)
    assert report.constants["FLOAT"] < 32 * 64 / 8


def test_one_value_off_the_grid_is_noticed():
    bump = torch.zeros(128, 64)
    bump[-1, -1] = 0.3
    model = Holding(
        lambda x, q, bump: x @ ((q + bump) * 0.5).T, q=codes(-8, 7, torch.int8, 128, 64), bump=bump
    )
    assert assert_parity(model, IDENTITY).runs[0].error == 0


def test_a_byte_mask_is_no_weight():
    model = Holding(lambda x, mask: x + mask.float(), mask=codes(0, 1, torch.uint8, 64, 64))
    assert assert_parity(model, IDENTITY).constants.keys() == {"FLOAT"}


def test_a_weight_that_two_layers_share():
    def twice(x, q, s):
        weight = q.float() * s
        return x @ weight.T @ weight

    model = Holding(twice, q=codes(-128, 127, torch.int8), s=torch.rand(32, 1) + 0.1)
    report = assert_parity(model, IDENTITY)
    assert [layer.reads[1] for layer in report.layers] == ["int8", "int8"]
    assert report.constants["FLOAT"] < 3 * 32


def test_int8_weight_matmul():
    model = Holding(
        lambda x, q, s: torch._weight_int8pack_mm(x, q, s), q=codes(-128, 127, torch.int8), s=torch.rand(32)
    )
    assert assert_parity(model, (torch.randn(3, 64),)).constants["INT8"] == 32 * 64


REARRANGED = {
    "rows": lambda a, b: a[:5],
    "columns": lambda a, b: functional.pad(a[:, :20], (0, 44)),
    "chunk": lambda a, b: a.chunk(2)[1],
    "flipped": lambda a, b: a.flip(0),
    "joined": lambda a, b: torch.cat([a, b]),
}


@pytest.mark.sweep
@pytest.mark.parametrize("rearrange", REARRANGED.values(), ids=list(REARRANGED))
@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
def test_a_weight_that_is_cut_or_joined_builds_and_stays_narrow(format, rearrange):
    scale = torch.rand(16, 1) + 0.1
    stored = [trtparity.quantize(torch.randn(16, 64), scale, format=format) for _ in range(2)]

    def model(x):
        return x @ rearrange(*(trtparity.dequantize(each, scale, format=format) for each in stored)).T

    report = assert_parity(model, IDENTITY)
    assert report.runs[0].error == 0
    assert report.constants[format.upper()] >= min(model(*IDENTITY).shape[1], 16) * 64


def test_codes_that_are_looked_up_before_they_are_scaled():
    model = Holding(lambda ids, q: functional.embedding(ids, q).float() * 0.1, q=codes(-128, 127, torch.int8))
    assert assert_parity(model, (torch.tensor([[1, 5, 0]]),)).constants["INT8"] == 32 * 64
