import pytest
import torch

import trtparity
from trtparity._host.loading import host


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture
def torch_tensorrt():
    """Torch-TensorRT, with the plugin on."""
    torch._dynamo.reset()
    with trtparity.enabled(), torch.no_grad():
        yield host()
