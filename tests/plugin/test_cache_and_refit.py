"""The engine cache and the refitter need a GPU. The keys and the weight maps that they go by do not."""

from contextlib import nullcontext

import pytest
import torch

import trtparity
from tests.plugin.models import BEYOND_FLOAT32, Positions, QuantizedLinear
from tests.support import Function
from trtparity._host.engines.offline import Partition
from trtparity._host.loading import host, upstream
from trtparity._host.patching import replaced
from trtparity.testing import assuming, without_gpu

X = torch.randn(4, 32)


def for_the_engine(ask, model, x, plugin):
    """Calls `ask` with what Torch-TensorRT would convert into the model's one engine."""
    answers = []

    def convert_module(source, inputs, settings, name, **_):
        answers.append(ask(source, inputs, settings))
        return Partition(name, source)

    program = torch.export.export(model, (x,))
    with plugin, without_gpu(), replaced(upstream("dynamo._compiler"), "convert_module", convert_module):
        host().dynamo.compile(program, arg_inputs=[x], min_block_size=1, immutable_weights=False)
    (answer,) = answers
    return answer


def key(model, x=X, *, stock=False, **options):
    def ask(*args):
        return upstream("dynamo._engine_cache:DiskEngineCache").get_hash(*args)

    return for_the_engine(ask, model, x, nullcontext() if stock else trtparity.enabled(**options))


def refit_map(model, **options):
    ask = upstream("dynamo._refit:construct_refit_mapping")
    return for_the_engine(ask, model, X, trtparity.enabled(**options))


def test_our_engines_are_not_the_stock_ones():
    stock = key(Positions(), BEYOND_FLOAT32, stock=True)
    assert key(Positions(), BEYOND_FLOAT32) != stock
    assert key(Positions(), BEYOND_FLOAT32, stock=True) == stock


def test_other_codes_share_an_engine():
    first, second = QuantizedLinear(), QuantizedLinear()
    assert not torch.equal(first.codes, second.codes)
    assert key(first) == key(second)


@pytest.mark.parametrize(
    "change", [{"scale": 2**-4}, {"zero_point": 3}, {"weight_scale": 2**-7}, {"features": 8}], ids=str
)
def test_other_ranges_and_sizes_do_not(change):
    assert key(QuantizedLinear(**change)) != key(QuantizedLinear())


def test_exact_rounding_is_in_the_key():
    model = QuantizedLinear(scale=0.03)
    assert key(model, exact_rounding=True) != key(model)


def test_a_scans_arguments_are_in_the_key():
    scans = [lambda x: x.cumsum(0), lambda x: x.cumsum(1), lambda x: x.cumsum(1, dtype=torch.float16)]
    assert len({key(Function(each)) for each in scans}) == len(scans)


def test_the_loop_is_not_the_cumulative_layer():
    with assuming(cumulative=False):
        loop = key(Positions())
    assert key(Positions()) != loop


def test_a_users_converter_is_in_the_key():
    def key_with(factor):
        @trtparity.converter(torch.ops.aten.neg.default)
        def neg(ctx, target, args, kwargs, name):
            return trtparity.Net(ctx, name).binary("PROD", args[0], factor)

        try:
            return key(Function(lambda x: -x))
        finally:
            trtparity.unregister(neg)

    assert key_with(-1.0) == key_with(-1.0)
    assert len({key(Function(lambda x: -x)), key_with(-1.0), key_with(-2.0)}) == 3


def test_a_users_repair_is_in_the_key():
    def key_with(factor):
        neg = trtparity.repair(torch.ops.aten.neg)(lambda x: x * torch.tensor([factor]))
        try:
            return key(Function(lambda x: -x))
        finally:
            trtparity.unregister(neg)

    assert key_with(-1.0) == key_with(-1.0) != key_with(-2.0)


@pytest.mark.parametrize(("old_zero_point", "zero_point"), [(0, 0), (3, -7)])
def test_a_refit_finds_every_new_code_and_scale(old_zero_point, zero_point):
    new = QuantizedLinear(scale=0.04, zero_point=zero_point, weight_scale=0.002)
    before, after = refit_map(QuantizedLinear(scale=0.03, zero_point=old_zero_point)), refit_map(new)
    assert before.keys() == after.keys()
    values = [each.flatten().tolist() for each in after.values()]
    assert new.codes.flatten().tolist() in values
    assert torch.tensor([new.scale]).tolist() in values
    # Beside a zero point, the layer reads the codes at a power of two, and the scales make up for it.
    units = [1.0] if zero_point == 0 else [2.0**-n for n in range(1, 65) if [2.0**-n] in values]
    assert any((new.scales / unit).flatten().tolist() in values for unit in units)


@pytest.mark.parametrize(
    ("change", "options"),
    [({"zero_point": 3}, {}), ({"features": 8}, {}), ({}, {"exact_rounding": True})],
    ids=str,
)
def test_weights_that_need_other_layers_match_none_of_our_constants(change, options):
    before = {name for name in refit_map(QuantizedLinear(scale=0.03)) if "trtparity" in name}
    assert before
    assert not before & refit_map(QuantizedLinear(scale=0.03, **change), **options).keys()


def test_older_releases_do_not_pair_our_constants_by_value():
    interpreter_class = upstream("dynamo.conversion._TRTInterpreter:TRTInterpreter")
    if not hasattr(interpreter_class, "_save_weight_mapping"):
        pytest.skip("this Torch-TensorRT pairs weights by name only")

    def weight_name_map(source, inputs, settings):
        interpreter = interpreter_class(source, inputs, compilation_settings=settings)
        interpreter._construct_trt_network_def()
        interpreter._save_weight_mapping()
        return interpreter.weight_name_map

    assert for_the_engine(weight_name_map, torch.nn.Linear(32, 8), X, trtparity.enabled())
    assert for_the_engine(weight_name_map, QuantizedLinear(), X, trtparity.enabled()) is None
