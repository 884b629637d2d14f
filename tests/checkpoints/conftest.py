import pytest


@pytest.fixture(autouse=True)
def _weights_stay_narrow(narrow_weights):
    """tests/kernels has the default's choice between narrow and float weights."""
