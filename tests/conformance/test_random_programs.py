"""Random chains of scans, quantize ops and ordinary ops: never wrong, and never worse than stock."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from tests.conformance.cases import Case
from tests.conformance.judging import FAULTS, NOT_COUNTED, RIGHT, judge
from tests.quantize.sources import qdq


def written(x):
    x = x.clone()
    x[:, -2:] = x[:, :1]
    return x


# Each keeps two axes. Values stay small multiples of a power of two, so that no rounding can move a tie.
SCANS = {
    "cumsum": lambda x: x.cumsum(1),
    "cumsum of rows": lambda x: x.cumsum(0),
    "cumprod": lambda x: x.sign().cumprod(1),
    "cummax": lambda x: x.cummax(1)[0],
    "cummin's indices": lambda x: x.cummin(0)[1],
}
QUANTIZE = {
    "symmetric": lambda x: qdq(x.float(), 0.5),
    "affine": lambda x: qdq(x.float(), 2.0, 3, torch.uint8),
}
ORDINARY = {
    "halve": lambda x: x * 0.5,
    "divide": lambda x: x / 4,
    "floor divide": lambda x: x // 2,
    "remainder": lambda x: x % 4,
    "compare": lambda x: (x > 1) + x,
    "where": lambda x: torch.where(x > 0, x, -x),
    "long": lambda x: x.long(),
    "int": lambda x: x.int(),
    "float": lambda x: x.float(),
    "floor": lambda x: x.floor(),
    "argmax": lambda x: x + x.argmax(1, keepdim=True),
    "max": lambda x: x - x.max(0, keepdim=True)[1],
    "total": lambda x: x - x.sum().sign(),
    "sort": lambda x: x.sort(dim=1, stable=True)[1],
    "last row": lambda x: x + x[-1],
    "size": lambda x: x + x.shape[0],
    "write": written,
    "pad": lambda x: functional.pad(x, (1, 0), value=2),
    "bucketize": lambda x: torch.bucketize(x, torch.tensor([-2.0, 0.0, 3.0])),
    "scatter_add": lambda x: x.scatter_add(1, (x > 0).long(), x),
}
STEPS = SCANS | QUANTIZE | ORDINARY
programs = st.tuples(
    st.lists(st.sampled_from(sorted(SCANS | QUANTIZE)), min_size=1, max_size=2),
    st.lists(st.sampled_from(sorted(ORDINARY)), min_size=2, max_size=4),
).flatmap(lambda parts: st.permutations([*parts[0], *parts[1]]))


@given(
    programs, st.sampled_from([torch.float32, torch.int64, torch.int32]), st.booleans(), st.integers(0, 99)
)
def test_a_random_program(names, dtype, is_dynamic, seed):
    def program(x):
        for name in names:
            x = STEPS[name](x)
        return [x]

    x = torch.randint(-6, 7, (3, 4), generator=torch.Generator().manual_seed(seed)).to(dtype)
    case = Case("", "dynamic float32" if is_dynamic else "float32", 0, program, (x,), "")
    (ours,) = judge([case])
    assert ours.outcome not in FAULTS + NOT_COUNTED, ours
    if ours.outcome != "one engine":
        (stock,) = judge([case], stock=True)
        assert stock.outcome not in RIGHT[: RIGHT.index(ours.outcome)], (ours, stock)
