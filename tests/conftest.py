import gc
import hashlib
import math
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.known_gaps import gap_of
from tests.speed import speed_up_export

settings.register_profile(
    "seeded",
    phases=(Phase.explicit, Phase.generate),  # shrinking would build hundreds of engines
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=100)
settings.load_profile("seeded")
speed_up_export()


def _beyond_the_sample(items):
    """Two thirds of the cases of each sweep. A case's name decides, so every run takes the same ones."""
    sweeps = {}
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("weekly"):
            sweeps.setdefault(item.function, []).append(item)
    for cases in sweeps.values():
        cases.sort(key=lambda item: hashlib.sha256(item.name.encode()).digest())
        yield from cases[math.ceil(len(cases) / 3) :]


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in _beyond_the_sample(items):
        item.add_marker(pytest.mark.weekly)
    for item in items:
        if gap := gap_of(item.name, torch.__version__):
            item.add_marker(pytest.mark.xfail(reason=gap.reason, raises=gap.error))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _cheap_collections():
    """Torch-TensorRT collects garbage in each compile, and would spend that time on imported modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def narrow_weights():
    """For tests of how an engine dequantizes a weight, which the default may store as floats instead."""
    import trtparity

    with trtparity.enabled(prefer="size"):
        yield


@pytest.fixture
def int8_convolution():
    """Whether this lane's TensorRT must run convolutions on INT8 activations."""
    from trtparity._host.builder import capabilities

    return bool(os.environ.get("TRTPARITY_EXPECT_INT8_CONVOLUTION")) or capabilities.has("int8_convolution")


@pytest.fixture
def run(capfd):
    """The command line: its status, and what it printed to stdout and stderr."""
    from trtparity.cli import main

    def call(*arguments):
        status = main([str(each) for each in arguments])
        return status, *capfd.readouterr()

    return call
