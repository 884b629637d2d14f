import pytest
import torch

import trtparity
from tests.plugin import host_state
from trtparity._host.loading import host


@pytest.fixture
def torch_tensorrt():
    return host()


@pytest.fixture
def untouched():
    """Torch-TensorRT before the test. A failing test must not leave the plugin on for the next."""
    yield host_state.snapshot()
    trtparity.disable()


@pytest.fixture
def partitions():
    """Turns the plugin on, and collects the engines that Torch-TensorRT builds."""
    torch._dynamo.reset()
    with trtparity.enabled(), trtparity.testing.without_gpu() as built, torch.no_grad():
        yield built
