"""The report says what Torch-TensorRT's own converter objected to."""

import pytest
import torch
from torch.nn import functional

import trtparity
from trtparity._host import releases

X = torch.randn(1, 1, 4, 4)
WIDE = torch.randn(1, 1, 8, 4)
ROWS = ({2: torch.export.Dim("rows", min=2, max=8)},)
DECLINED = {
    "`gather` converter takes no dynamic index": (lambda x: WIDE.gather(3, (x > 0).long()), ROWS),
    "`sort` converter takes no dynamic input": (lambda x: x.sort(2), ROWS),
    "does not take ceil_mode=True": (lambda x: functional.avg_pool2d(x, 3, ceil_mode=True), None),
    "does not take divisor_override=5": (lambda x: functional.avg_pool2d(x, 2, divisor_override=5), None),
    "does not take dtype=float64": (lambda x: x.sin().double(), None),
    "takes no int64 input or other": (lambda x: x.long() & (x * 2).long(), None),
    "gives only the op's first result": (lambda x: x.max(2), None),
    "declines the node: Concatenation rejected": (lambda x: torch.cat([x.sin(), x.flatten()[:0]]), None),
}


@pytest.mark.skipif(
    releases.is_before(2, 14) or not releases.is_before(2, 15), reason="its validators differ"
)
@pytest.mark.parametrize("reason", DECLINED)
def test_the_reason_names_the_argument(reason):
    model, shapes = DECLINED[reason]
    report = trtparity.check(model, (X,), dynamic_shapes=shapes, min_block_size=1, stock=True)
    (refused,) = (node for node in report.nodes if node.outcome == "refused")
    assert reason in refused.reason
