from importlib.util import find_spec

import pytest

# These libraries are built for one PyTorch, so only the default stack of the matrix has them.
NEEDS = {"test_fbgemm.py": "fbgemm_gpu", "test_modelopt_blocks.py": "modelopt"}
collect_ignore = [name for name, library in NEEDS.items() if find_spec(library) is None]


@pytest.fixture(autouse=True)
def _weights_stay_narrow(narrow_weights):
    """tests/kernels has the default's choice between narrow and float weights."""
