"""What the four scans from ordinary layers share: shapes, work, depth and builds."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import trtparity
from examples.render_rays import Renderer, rays
from tests.beside_eager import assert_matches_eager
from tests.documented_types import kind_of
from tests.scans.cases import LONGEST, any_rows, assert_same, name, on, together
from tests.support import assert_identical, build, layers, outcomes
from trtparity._host.engines.runtime_rules import taking_empty_inputs
from trtparity.testing import assuming, without_gpu

OPS = [torch.cumprod, torch.cummax, torch.cummin, torch.logcumsumexp]
each_op = pytest.mark.parametrize("op", OPS, ids=name)


def odd_numbers(*shape):
    """Their product never wraps to 0, so every element shows in all later results."""
    return 2 * torch.randint(-(2**40), 2**40, shape) + 1


def depth(network):
    depths = {}
    for layer in network:
        inputs = filter(None, map(layer.get_input, range(layer.num_inputs)))
        depths[layer.get_output(0).name] = 1 + max((depths.get(each.name, 0) for each in inputs), default=0)
    return max(depths.values())


@pytest.mark.parametrize("length", [2, 5, 16, 17, 65, 4099])
def test_work_is_linear_and_depth_logarithmic(length):
    partition = assert_identical(on(torch.cumprod), (odd_numbers(length),))
    products = [each.get_output(0) for each in partition.network if kind_of(each) == "ELEMENTWISE PROD"]
    assert length - 1 <= sum(math.prod(each.shape) for each in products) <= 3 * length
    assert depth(partition.network) <= 8 * math.ceil(math.log2(length) / 2)
    assert not layers(partition)["RECURRENCE"]


def test_every_length_up_to_the_maximum():
    for length in range(1, LONGEST + 1):
        x = odd_numbers(2, length)
        assert_same(any_rows(torch.cumprod, torch.int64)(x), x.cumprod(-1))


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 6), (torch.int64, 6), (torch.int64, 4)], ids=str)
def test_an_axis_that_is_empty_at_run_time(dtype, most):
    x, shapes = torch.ones(3, dtype=dtype), ({0: Dim("length", min=0, max=most)},)
    _, partition = build(on(torch.cummax), (x,), dynamic_shapes=shapes)
    with taking_empty_inputs():  # the network takes it, though the engine's profile starts at 1
        assert_same(tuple(partition.execute_engine([x[:0]])), tuple(x[:0].cummax(0)))


def test_a_derived_axis_unrolls_to_its_own_maximum():
    shapes = ({0: Dim("length", max=4)},)
    module, partition = build(
        lambda x: torch.cat([x, x + 2]).cumprod(0), (odd_numbers(3),), dynamic_shapes=shapes
    )
    x = odd_numbers(4)
    assert_same(module(x), torch.cat([x, x + 2]).cumprod(0))
    assert not layers(partition)["RECURRENCE"]


@each_op
def test_an_axis_without_a_maximum(op):
    shapes = ({0: Dim("batch", max=3), 1: Dim("length")},)
    module, partition = build(on(op, 1), (torch.ones(2, 5, 2),), dynamic_shapes=shapes)
    assert layers(partition)["TRIP_LIMIT"] == 1
    for length in (1, 2, 3, 4, 5, 64, 65, 1025):
        x = 1 + torch.randn(3, length, 2).round() / 16
        x[0, length // 2, 0], x[1, length // 2, 0] = torch.nan, -torch.inf
        torch.testing.assert_close(module(x), op(x, 1), rtol=1e-4, atol=0, equal_nan=True)


def test_the_report_asks_for_a_maximum():
    report = assert_matches_eager(on(torch.cumprod), (odd_numbers(5),), dynamic_shapes=({0: Dim("length")},))
    assert "give its Dim a max" in report.nodes[0].reason


@each_op
def test_zero_d_empty_and_rank_8(op):
    cases = [(on(op, dim), torch.tensor(-2.5)) for dim in (0, -1)]
    cases += [(on(op, dim), torch.ones(2, 0, 3).half()) for dim in (0, 1)]
    cases += [(on(op, -1), torch.randn(3, 1)), (on(op, -6), torch.randn(1, 2, 5, 1, 2, 1, 2, 1))]
    with assuming(cumulative=False):
        report = assert_matches_eager(*together(cases))
    # Torch-TensorRT's decompositions must hand over the op itself.
    assert outcomes(report, f"aten.{op.__name__}.") == {"emulated"}


@each_op
def test_dynamic_axes_around_a_static_one(op):
    shapes = ({0: Dim("outer", min=1, max=3), 3: Dim("inner", min=1, max=4)},)
    assert_matches_eager(on(op, 2), (torch.randn(2, 2, 3, 2),), dynamic_shapes=shapes)


@pytest.mark.sweep
@each_op
@pytest.mark.parametrize(
    "length", [None, Dim("length", max=6), Dim("length")], ids=["static", "max", "no_max"]
)
def test_refittable(op, length):
    x, shapes = torch.randn(5), length and ({0: length},)
    module, partition = build(on(op), (x,), dynamic_shapes=shapes, immutable_weights=False)
    torch.testing.assert_close(module(x), op(x, -1))
    assert not partition.refit_names


def test_refittable_identities_keep_every_bit():
    x = torch.tensor([[-(2**63)] * 5, [2**63 - 1] * 5])
    assert_identical(lambda x: (x.cummax(1), x.cummin(1)), (x,), immutable_weights=False)


def test_all_scans_of_one_tensor():
    report = assert_matches_eager(
        lambda x: [op(x, dim) for op in (torch.cumsum, *OPS) for dim in (0, 1)], (torch.randn(2, 3),)
    )
    assert report.engines == 1


def test_truncate_double():
    x = torch.randn(4, dtype=torch.float64)
    assert_matches_eager(lambda x: [op(x, 0) for op in OPS], (x,), truncate_double=True)


def test_torch_compile():
    def model(x):
        return x.cumprod(0), *x.cummax(0), x.logcumsumexp(0)

    torch.compiler.reset()
    x, options = torch.randn(4), {"min_block_size": 1, "pass_through_build_failures": True}
    with trtparity.enabled(), without_gpu() as partitions:
        got = torch.compile(model, backend="tensorrt", options=options)(x)
    assert len(partitions) == 1
    torch.testing.assert_close(got, model(x))


def test_rays_render_in_one_engine():
    assert assert_matches_eager(Renderer().eval(), rays(side=2, samples=8)).engines == 1


@pytest.mark.weekly
def test_stock_needs_several_engines_for_rays():
    assert trtparity.check(Renderer().eval(), rays(side=2, samples=8), stock=True).engines > 1


@given(st.sampled_from(OPS), st.lists(st.integers(1, 6), min_size=1, max_size=4), st.data())
def test_any_shape(op, shape, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_matches_eager(on(op, dim), (torch.randn(shape),))
