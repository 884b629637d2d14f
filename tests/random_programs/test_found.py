"""Programs in which `make random-programs` found a fault."""

import pytest
import torch

from tests.random_programs.judging import RIGHT, judge
from tests.random_programs.program import SIZES, Program


def program(*lines, shape=("n", "m"), dtype=torch.float32, sizes=SIZES):
    return Program(0, 0, (("x", dtype, shape), ("y", dtype, shape)), lines, sizes)


FOUND = {
    "a written slice that has one element at the example": program(
        "v2 = torch.fmod(x.min(0)[0], min(n, 4))",
        "v3 = v2.clone(); v3[(-n // 3):(n % 4)] = 2",
        "v4 = v3 / ((n + 1) // 2)",
        dtype=torch.bool,
    ),
    "a range that a test of strides would narrow": program(
        "v2 = torch.fake_quantize_per_tensor_affine(x.sum(-2), 0.5, -1, -128, 127)",
        "v3 = v2.unfold(0, 2, 3).tanh()",
        shape=("n", "m", 4),
        sizes=SIZES[:4],
    ),
    "a bound of -n before the axis's start": program(
        "v2 = -x[:, :, -m:9]", shape=("n", "m", 4), dtype=torch.int64
    ),
    "a select between equal branches": program(
        "v2 = x.all()", "v3 = torch.where(v2 > 0, v2, v2)[None].cumsum(-1)", shape=("n",), sizes=SIZES[:1]
    ),
    "a long division behind a reduction": program(
        "v2 = (-2 - x.amin(-1)) % max(n, m)", "v3 = v2.transpose(-1, 0).count_nonzero(0)", shape=(2, "n", "m")
    ),
    "a slice that is empty at the example, and on its guard's boundary": program(
        "v2 = x + y", "v3 = v2.clone(); v3[:, (n + 3)::2] *= 2", "v4 = v3.diff(dim=-2)", sizes=SIZES[:4]
    ),
    "the variance along an axis of a 0-d tensor": program("v2 = x.sum().var(-1, correction=0)"),
    "a reshape to a computed size of 0": program(
        "v2 = (x[:, :, -m:-1:3] + 1).flatten(0)", shape=(1, 2, "n", "m")
    ),
    "a negative start, and an end past the axis": program("v2 = x[-1:(n + 3)] + 1", shape=("n",)),
    "a length that is 1 at every size from 2": program("v2 = x.sum() + torch.arange(min(n, 4), 1, -3)"),
    "an any over an axis that is empty only at size 1": program("v2 = (x[1:] > 9).repeat(2, 1).any()"),
    "an index that is negative only at size 1": program("v2 = x[:, n - 2] + 1", sizes=((3, 5), (1, 6))),
    "a dynamic start and a static end": program("v2 = x.clone(); v2[:, -m:1] = 0"),
    "two integer remainders before a reduction": program(
        "v2 = (x % (m + 3) % (n + 2)).sum(1)", dtype=torch.int64
    ),
    "a long chain of the model's own between reductions": program(
        "v2 = x.amax(0)", *["v2 = torch.maximum(v2 - 1, -v2)"] * 14, "v3 = v2.sum()", sizes=SIZES[:2]
    ),
    "attention with a dynamic width": program("v2 = F.scaled_dot_product_attention(*[x[None].sign()] * 3)"),
    "a long division behind a gather": program("v2 = x.unfold(0, 2, 3).fmod((n + 1) // 2)", shape=("n",)),
    "a layer that is invalid only at a size that a guard refuses": program(
        "v2 = x[:, None].expand(max(n, 3), n) + 1", shape=("n",)
    ),
    "a transpose of a written vector": program("v2 = x.clone(); v2[0] = 2", "v3 = v2.t()", shape=("n",)),
}


@pytest.mark.parametrize("found", FOUND.values(), ids=FOUND)
def test_it_stays_right(found):
    (result,) = judge([found])
    assert result.outcome == RIGHT, f"{result}\n{found}"
