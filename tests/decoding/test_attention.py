"""Each condition under which a rewrite of attention keeps its values, in a plain compile against eager."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as attend

from benchmarks.caches import by_interleaving
from tests.support import build
from trtparity._host import releases
from trtparity.graph.cache_ops import ATTEND

pytestmark = pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
HALF, BF16, FLOAT = torch.float16, torch.bfloat16, torch.float32
TOLERANCES = {FLOAT: 1e-4, HALF: 4e-3, BF16: 3.2e-2}
HIDDEN = (torch.arange(64) >= torch.tensor([[40], [0]]))[:, None, None]
"""The second row sees no key."""


def operands(dtype, length=64):
    return [torch.randn(2, heads, size, 16).to(dtype) for heads, size in ((4, 1), (2, length), (2, length))]


def by_matmuls(query, key, value, change):
    key, value = (by_interleaving(each, 2) for each in (key, value))
    return change(query @ key.mT).float().softmax(-1).to(query.dtype) @ value


def assert_as_eager(model, args, rewritten=None, **settings):
    module, partition = build(model, args, **settings)
    for at, (got, wanted) in enumerate(zip(module(*args), model(*args), strict=True)):
        close = {"rtol": TOLERANCES[wanted.dtype], "atol": TOLERANCES[wanted.dtype], "equal_nan": True}
        torch.testing.assert_close(got, wanted, **close, msg=lambda text, at=at: f"output {at}: {text}")
    if rewritten is not None:
        assert sum(node.target is ATTEND for node in partition.nodes) == rewritten


@pytest.mark.parametrize("dtype", [HALF, BF16], ids=str)
def test_an_added_mask_of_any_type(dtype):
    masks = [
        0.5 * torch.arange(64.0) + 3000,
        torch.where(HIDDEN, -1e9, 0),
        torch.where(HIDDEN, -math.inf, 0),
        torch.where(HIDDEN, torch.finfo(dtype).min, 0).to(dtype),
        torch.tensor([[[[-1e9]]], [[[500.0]]]]),
    ]

    def model(query, key, value, masks):
        return [by_matmuls(query, key, value, lambda x, mask=mask: x / 4 + mask) for mask in masks]

    assert_as_eager(model, (*operands(dtype), masks), rewritten=len(masks))


@pytest.mark.parametrize("dtype", [HALF, BF16, FLOAT], ids=str)
def test_a_replaced_score_counts_for_nothing(dtype):
    query, key, value = operands(dtype)
    key[0, :, 40:50], key[0, :, 50], key[0, :, 51] = 3e4, math.inf, math.nan
    fills = (-1e4, torch.finfo(dtype).min, -math.inf)

    def model(query, key, value, hidden):
        changes = [lambda x, fill=fill: (x / 4).masked_fill(hidden, fill) for fill in fills]
        changes.append(lambda x: torch.where(~hidden, x / 4, torch.tensor(-1e9)))  # infinite in fp16
        return [by_matmuls(query, key, value, change) for change in changes]

    assert_as_eager(model, (query, key, value, HIDDEN), rewritten=3)


def test_what_the_kernel_would_change_stays_as_written():
    def model(query, key, value, hidden):
        def shared(scores):
            results.append(scores)
            return scores

        results, halves = [], [query.half() * 1000, key.half() / 8000, value.half()]
        return [
            by_matmuls(query.abs(), -1e4 * key.abs(), value, lambda x: x.masked_fill(hidden, -1e4)),
            by_matmuls(query, key, value, lambda x: x.bfloat16()),
            by_matmuls(query, key, value, lambda x: torch.add(x, hidden.float(), alpha=-3)),
            by_matmuls(query, key, value, shared),
            by_matmuls(*halves, lambda x: x * 64),
            by_matmuls(*halves, lambda x: (x + hidden * -1e9).half()),
            *results,
        ]

    # Whole numbers, so that no sum rounds and no tie flips.
    query, key, value = operands(FLOAT)
    assert_as_eager(model, (query.round(), key.round(), value, HIDDEN), rewritten=0)


@pytest.mark.parametrize("dtype", [HALF, FLOAT], ids=str)
def test_nothing_is_read_past_the_filled_part(dtype):
    query, key, value = operands(dtype)
    key[:, :, 40:], value[:, :, 40:] = math.nan, math.inf

    def model(query, key, value, bias):
        key, value = key[:, :, :40], value[:, :, :40]
        return [
            attend(query, key, value, bias.to(dtype), enable_gqa=True),
            attend(query, key, value, bias[:, None, None, :1] > 0, enable_gqa=True),
            by_matmuls(query, key, value, lambda x: x / 4 + bias),
            attend(query, key, value, bias + 3000, enable_gqa=True),
        ]

    assert_as_eager(model, (query, key, value, torch.randn(1, 40)), rewritten=3 + (dtype == FLOAT))


@pytest.mark.parametrize("settings", [{}, {"decompose_attention": True}], ids=["layer", "decomposed"])
def test_an_fp32_mask_on_attention_of_16_bits(settings):
    def model(x, mask, bias):
        lowest = torch.where(mask < 0, torch.finfo(HALF).min, 0).half()
        results = [attend(*[x.to(dtype)] * 3, each) for dtype in (HALF, BF16) for each in (mask, bias)]
        return [*results, attend(*[x.half()] * 3, lowest)]

    mask = torch.tensor([[-1e9], [-math.inf], [0], [0]]) + torch.full((4, 4), -1e9).triu(3)
    assert_as_eager(model, (torch.randn(1, 2, 4, 16), mask, 3000 + torch.randn(4, 4)), **settings)


def test_an_fp32_mask_that_fits_keeps_the_attention_in_16_bits():
    def model(x, hidden):
        return attend(x, x, x, torch.zeros(4, 4).masked_fill(hidden, -math.inf))

    _, partition = build(model, (torch.randn(1, 2, 4, 16).half(), torch.ones(4, 4).triu(1).bool()))
    layers = [each for each in partition.network if each.type.name == "ATTENTION_INPUT"]
    assert [each.get_input(0).dtype.name for each in layers] == ["HALF"]


def test_repeats_that_are_no_groups_of_heads_stay():
    def model(query, key):
        heads, positions = by_interleaving(key, 2), by_interleaving(key[0, :1], 2)
        return [attend(query[:, :1], heads, heads), attend(query, positions, positions, is_causal=True)]

    assert_as_eager(model, (torch.randn(2, 4, 6, 16), torch.randn(2, 2, 3, 16)))
