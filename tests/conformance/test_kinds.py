"""Faults whose remedy is no single repair, and further inputs of each kind."""

import pytest
import torch
from torch.nn import functional

import trtparity
from tests.call.plain import compiled
from tests.conformance.cases import Case
from tests.conformance.judging import FAULTS, judge
from tests.conformance.witnesses import CACHE, HALVES, IDS, NINE, ODD, PIXELS
from tests.support import Function, build, layers
from trtparity._host import releases
from trtparity.testing import assert_parity

GRID = torch.arange(12.0).reshape(3, 4).sin()
CUBE = torch.arange(27.0).reshape(3, 3, 3)


def written(x, where, value):
    x = x.clone()
    x[where] = value
    return x


def result_of(model, *inputs, dynamic=False):
    variant = "dynamic float32" if dynamic else "float32"
    return judge([Case("", variant, 0, lambda *each: list(model(*each)), inputs, "")])[0]


STATIC = {
    "index_results": (lambda x: [x.long().scatter(1, x.argmax(1, True), x.argmin(1, True))], GRID),
    "results_that_need_no_layer": (
        lambda x: [x.slice_scatter(x, 0, 0, 3), y := x.sin(), y.clone(), y.float()],
        GRID,
    ),
    "negated_int8": (lambda x: [(-x).float(), -x < 0, (-x).sum()], torch.tensor([-128, 3], dtype=torch.int8)),
    "all_of_nothing": (lambda x: [(x[:, 1:] >= x[:, :-1]).all(1), x[:, 1:].any()], GRID[:, :1]),
    "0d_results": (lambda x: [x.var(), x.std(), torch.stack([x.sum() // 2, x.sum() ** 2])], GRID),
    "strided_writes": (lambda y: [written(y, (..., slice(0, 6, 2), slice(None)), y[:, :, :3] + 1)], CACHE),
    "open_ends": (
        lambda y: [
            written(y, (slice(None), slice(2, None)), y[:, :2]),
            written(y, (..., slice(-1, None)), 0),
            written(y, (..., -1), 0),
        ],
        GRID,
    ),
    "indexed_writes": (
        lambda x, i: [
            written(x, where, x[0, 0]) for where in (i, (slice(None), i), (i, slice(None), i), i[None])
        ],
        CUBE,
        torch.tensor([0, -1]),
    ),
    "copies_to_indices": (
        lambda x, i: [x.index_copy(2, i, x[:, :, :2] + 1), x.index_fill(-2, i, x.sum().long() + 3)],
        CACHE,
        torch.tensor([4, 1]),
    ),
    "scattered_numbers": (
        lambda x, i: [x.to(each).scatter(1, i, 1) for each in (torch.float32, torch.bfloat16, torch.bool)],
        GRID,
        torch.tensor([[0], [2]]),
    ),
    "reducing_scatters": (
        lambda x, i: [
            x.scatter_reduce(1, i, x * 2, how, include_self=with_self)
            for how, with_self in (("mean", True), ("mean", False), ("amax", False), ("prod", True))
        ],
        GRID,
        torch.tensor([[0, 0, 3], [2, 1, 2]]),
    ),
    "vectors": (lambda x: [*x.topk(2), *x.sort(stable=True), *x.min(0), x.argsort(stable=True)], IDS.flip(0)),
    "fp8_input": (
        lambda q, cache: [q @ (cache.half() * 0.5).mT],
        GRID.half(),
        GRID.to(torch.float8_e4m3fn),
    ),
}
DYNAMIC = {
    "negative_indices": (
        lambda x, i: [x[i], x[-2:], x[x.shape[0] - 2], x[:7], x[-7:]],
        GRID,
        torch.tensor([-1, 2]),
    ),
    "open_ends": (lambda y: [written(y, where, 0) for where in (-1, slice(1, None), slice(None, -1))], GRID),
    "diagonal": (lambda x: [x.diagonal() + 1], GRID[:3, :3]),
    "dynamic_bounds": (lambda x: [x.slice_scatter(x[:2].long(), -2, x.shape[0] - 2, x.shape[0])], GRID * 9),
    "counts": (lambda x: [x.var(), x.std(0), x * (1 / x.shape[0])], GRID),
    "expanded_index": (
        lambda i, x: [x.new_zeros(4, 3).scatter_add(0, i[:, None].expand_as(x), x)],
        IDS,
        GRID.T + 0,
    ),
    "searches": (lambda x: [torch.searchsorted(HALVES - 1, x, right=True), *x.max(0), (x > 0).all(0)], GRID),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", STATIC)
def test_it_is_right_in_one_engine(name):
    assert result_of(*STATIC[name]) == ("one engine", "", ())


@pytest.mark.sweep
@pytest.mark.parametrize("name", DYNAMIC)
def test_it_is_right_at_another_length(name):
    model, *inputs = DYNAMIC[name]
    assert result_of(model, *(x.contiguous() for x in inputs), dynamic=True) == ("one engine", "", ())


@pytest.mark.parametrize(
    "model",
    [lambda x: [x.repeat_interleave(x, 0) * 2], lambda x: [(x > 9).nonzero() * 2, x[x > 1] + 1]],
    ids=["repeat_interleave", "masks"],
)
def test_sizes_that_depend_on_data_stay_in_pytorch(model):
    result = result_of(model, ODD)
    assert any("depends on data" in reason for _, reason in result.refusals), result


@pytest.mark.parametrize(
    ("model", "x", "outcome"),
    [
        (lambda x: [x + x.shape[0]], PIXELS[0], "in PyTorch"),
        (
            lambda x: [((x + 1).short() * x.shape[0]).long(), ((x + 1).double().sum() / x.shape[0]).float()],
            ODD * 5000,
            "in part",
        ),
        (lambda x: [(x + 1).to(torch.uint8).clamp(max=x.shape[0]).long()], ODD, "in part"),
    ],
    ids=["uint8", "int16_and_float64", "cast_back"],
)
def test_a_node_in_pytorch_gets_its_size_as_a_number(model, x, outcome):
    result = result_of(model, x, dynamic=True)
    assert result.outcome == outcome, result


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases return no complex tensor")
def test_only_complex_nodes_stay_in_pytorch_beside_an_fft():
    refusals = result_of(lambda x: [torch.fft.rfft(x)], GRID).refusals
    assert {reason for _, reason in refusals} == {"TensorRT has no complex numbers"}


PAIRS, TURN = GRID.reshape(3, 2, 2), torch.polar(torch.ones(2), HALVES[:2])
COMPLEX = {
    "view": lambda x: [torch.view_as_complex(x)],
    "beside_another_result": lambda x: [x.sin(), torch.view_as_complex(x + 1) * TURN],
    "broadcast": lambda x: [torch.complex(x, x[0, 0]) * TURN],
    "fft": lambda x: [(torch.fft.fft(x) * TURN).sum(-1), torch.fft.fft(x).imag + 1],
}


@pytest.mark.sweep
@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases return no complex tensor")
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_results_stay_complex(name):
    assert result_of(COMPLEX[name], PAIRS).outcome not in FAULTS
    assert result_of(COMPLEX[name], PAIRS, dynamic=True).outcome not in FAULTS
    torch.testing.assert_close(
        compiled(Function(COMPLEX[name]), [PAIRS], min_block_size=5)(PAIRS), COMPLEX[name](PAIRS)
    )


def test_scatter_add_is_not_unrolled():
    def count(length):
        ids = torch.arange(length) % 4
        return layers(build(lambda i, x: torch.zeros(4).scatter_add(0, i, x), (ids, ids.float()))[1]).total()

    assert count(8) == count(500)


def test_a_stable_sort_does_not_rest_on_the_order_of_ties_in_top_k(monkeypatch):
    from trtparity.reference import registry

    def later_ties_first(layer, x):
        axis = layer.axes.bit_length() - 1
        values, indices = x.flip(axis).sort(dim=axis, descending=layer.op.name == "MAX", stable=True)
        return values, x.shape[axis] - 1 - indices

    monkeypatch.setitem(registry.FUNCTIONS, "TOPK", later_ties_first)
    assert result_of(lambda x: x.sort(dim=1, stable=True), NINE // 3).outcome == "one engine"
    assert result_of(lambda x: x.sort(dim=1), NINE // 3).outcome == "wrong"


def test_a_cache_that_nothing_reads_is_written():
    def write(cache, new):
        cache[:, :, 1:2] = new[0]
        return new + 1

    assert_parity(write, (CACHE, HALVES))


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
def test_only_a_cache_that_the_model_writes_is_updated_in_place():
    def update(cache, new):
        cache[:, :, 1:3] = new
        return cache.sum()

    new = torch.ones(1, 1, 2, 1)
    assert build(update, (CACHE.clone(), new))[1].aliased_io
    assert not build(lambda cache, new: update(cache.clone(), new), (CACHE, new))[1].aliased_io


def test_a_float_model_gets_the_layers_of_stock():
    model = torch.nn.Sequential(
        *(torch.nn.Conv2d(2, 4, 3), torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(2)),
        torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, activation=functional.gelu),
    ).eval()
    stock, ours = (trtparity.check(model, (torch.ones(2, 2, 6, 6),), stock=each) for each in (True, False))
    assert (ours.nodes, ours.kernels) == (stock.nodes, stock.kernels)
