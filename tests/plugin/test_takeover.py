"""Whatever the stock converters of the installed Torch-TensorRT get right, ours do too."""

import pytest
import torch

import trtparity
from trtparity.testing import assert_parity

SAMPLE = torch.arange(12).reshape(3, 4) % 5
DYNAMIC = ({1: torch.export.Dim("length", min=2, max=16)},)
CUMSUMS = {
    "float": (SAMPLE.float(), None, None),
    "half": (SAMPLE.half(), None, None),
    "int": (SAMPLE.int(), None, None),
    "bool": (SAMPLE.bool(), None, None),
    "explicit_dtype": (SAMPLE, torch.float32, None),
    "dynamic_axis": (SAMPLE.float(), None, DYNAMIC),
}


def assert_no_regression(model, args, **options):
    stock = trtparity.check(model, args, stock=True, min_block_size=1, **options)
    if not stock.ok:
        pytest.skip("the stock converter of this Torch-TensorRT gets it wrong")
    ours = assert_parity(model, args, **options)
    assert ours.engines <= stock.engines
    assert "native" in {node.outcome for node in ours.nodes}
    assert {node.outcome for node in stock.nodes} == {"stock"}


@pytest.mark.parametrize(("x", "dtype", "dynamic_shapes"), CUMSUMS.values(), ids=list(CUMSUMS))
def test_cumsum(x, dtype, dynamic_shapes):
    assert_no_regression(lambda x: x.cumsum(1, dtype=dtype), (x,), dynamic_shapes=dynamic_shapes)
