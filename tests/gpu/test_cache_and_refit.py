import pytest
import torch

import trtparity
from tests.gpu.engines import compiled, exported
from tests.plugin.models import BEYOND_FLOAT32, Positions, QuantizedLinear, assert_equal
from trtparity._host.loading import upstream

pytestmark = pytest.mark.gpu
X = torch.randn(4, 32)


@pytest.fixture
def cache(torch_tensorrt):
    class Cache(upstream("dynamo._engine_cache:BaseEngineCache")):
        def __init__(self):
            self.entries, self.saves = {}, 0

        def save(self, hash, blob, *_, **__):
            self.entries[hash] = blob
            self.saves += 1

        def load(self, hash, *_, **__):
            return self.entries.get(hash)

    return Cache()


def through(cache, model, x=X):
    settings = {"immutable_weights": False, "cache_built_engines": True, "reuse_cached_engines": True}
    return compiled(model, x, custom_engine_cache=cache, **settings)(x.cuda())


def test_a_cache_hit_has_the_new_weights(cache):
    for model in (QuantizedLinear(), QuantizedLinear()):
        assert_equal(through(cache, model), model(X))
    assert cache.saves == 1


def test_other_ranges_miss_the_cache(cache):
    for model in (QuantizedLinear(), QuantizedLinear(scale=2**-4)):
        assert_equal(through(cache, model), model(X))
    assert len(cache.entries) == 2


def test_a_stock_engine_is_never_served(cache):
    trtparity.disable()
    through(cache, Positions(), BEYOND_FLOAT32)
    trtparity.enable()
    assert_equal(through(cache, Positions(), BEYOND_FLOAT32), Positions()(BEYOND_FLOAT32))
    assert len(cache.entries) == 2


def refitted(torch_tensorrt, old, new):
    module = compiled(old, X, immutable_weights=False)
    return torch_tensorrt.dynamo.refit_module_weights(module, exported(new, X), arg_inputs=(X.cuda(),))


@pytest.mark.parametrize(("old_zero_point", "zero_point"), [(0, 0), (3, -7)])
def test_a_refit_takes_new_codes_scales_and_zero_points(old_zero_point, zero_point, torch_tensorrt):
    new = QuantizedLinear(scale=2**-4, zero_point=zero_point, weight_scale=2**-9)
    module = refitted(torch_tensorrt, QuantizedLinear(zero_point=old_zero_point), new)
    assert_equal(module(X.cuda()), new(X))


@pytest.mark.parametrize("change", [{"zero_point": 3}, {"features": 8}], ids=str)
def test_a_refit_that_needs_other_layers_is_an_error(change, torch_tensorrt):
    with pytest.raises(AssertionError, match="compile them instead of refitting"):
        refitted(torch_tensorrt, QuantizedLinear(), QuantizedLinear(**change))
