"""Each refusal gives its reason, leaves a model that still runs, and is needed."""

from types import SimpleNamespace

import pytest
import torch

import trtparity
from tests.beside_eager import assert_calls_match, assert_matches_eager
from tests.scans.cases import name, on, together
from tests.support import export
from trtparity import registry
from trtparity.checking.running.compiled import Compiled
from trtparity.converters.scans.dtypes import check_scan
from trtparity.testing import assuming

X = torch.tensor([1.0, 3.0, 2.0])
DOUBLE, SHORT = "truncate_double=True", "int16"
REFUSED = {
    "float64_cumsum": (torch.cumsum, X.double(), {}, DOUBLE),
    "float64_cumprod": (torch.cumprod, X.double(), {}, DOUBLE),
    "float64_cummax": (torch.cummax, X.double(), {}, DOUBLE),
    "float64_cummin": (torch.cummin, X.double(), {}, DOUBLE),
    "float64_logcumsumexp": (torch.logcumsumexp, X.double(), {}, DOUBLE),
    "float64_result": (torch.cumsum, X, {"dtype": torch.float64}, DOUBLE),
    "int16_input": (torch.cumsum, X.short(), {}, SHORT),
    "int16_cummax": (torch.cummax, X.short(), {}, SHORT),
    "int16_result": (torch.cumsum, X, {"dtype": torch.int16}, SHORT),
}
each_refusal = pytest.mark.parametrize(("op", "x", "kwargs", "reason"), REFUSED.values(), ids=list(REFUSED))


@pytest.fixture(autouse=True, params=[True, False], ids=["layer", "loop"])
def _both_paths(request):
    with assuming(cumulative=request.param):
        yield


@pytest.mark.sweep
@each_refusal
def test_the_scan_stays_in_pytorch_with_a_reason(op, x, kwargs, reason):
    report = assert_matches_eager(*together([(on(op, **kwargs), x), (torch.relu, X)]), allow_fallback=True)
    (scan,) = (node for node in report.nodes if op.__name__ in node.op)
    assert scan.outcome == "refused"
    assert reason in scan.reason


@each_refusal
def test_without_the_check_it_does_not_convert(op, x, kwargs, reason):
    trtparity.plugin.load_extensions()
    target = getattr(torch.ops.aten, op.__name__).default
    ours = registry.converters[target][-1].function
    unchecked = trtparity.converter(target)(lambda *arguments: ours(*arguments))
    try:
        report = trtparity.check(on(op, **kwargs), (x,), min_block_size=1)
    finally:
        registry.unregister(unchecked)
    (finding,) = (*report.failures, *report.differences)
    assert ("float64" if reason == DOUBLE else "int16") in repr(finding)


def test_a_complex_result_stays_in_pytorch():
    model, compiled = on(torch.cumsum, dtype=torch.complex64), Compiled()
    report = trtparity.check(model, (X,), min_block_size=1, _compiled=compiled)
    assert_calls_match(compiled.module, model, (X,))
    (scan,) = (node for node in report.nodes if "cumsum" in node.op)
    assert (scan.outcome, report.differences, report.failures) == ("refused", [], [])
    assert "complex" in scan.reason


@pytest.mark.parametrize("op", [torch.cumsum, torch.cumprod], ids=name)
def test_torch_tensorrt_splits_complex_inputs_into_real_scans(op):
    assert_matches_eager(on(op), (torch.tensor([1 + 2j, 3 - 1j, 0.5j]),), allow_fallback=True)


@pytest.mark.parametrize(
    ("op", "x", "kwargs", "reason"),
    [
        (torch.cumsum, X, {"dtype": torch.bool}, "bool"),
        (torch.cumprod, X, {"dtype": torch.bool}, "bool"),
        (torch.logcumsumexp, X.long(), {}, "floats only"),
        (torch.cumsum, X.to(torch.float8_e4m3fn), {}, "8-bit floats"),
    ],
    ids=["cumsum_in_bool", "cumprod_in_bool", "integer_logcumsumexp", "fp8"],
)
def test_what_eager_cannot_compute_gets_no_value(op, x, kwargs, reason):
    with pytest.raises(NotImplementedError, match="not implemented for"):
        op(x, 0, **kwargs)
    *_, node, _ = export(on(op, **kwargs), (x,)).graph.nodes
    assert reason in check_scan(node, SimpleNamespace(truncate_double=False, use_explicit_typing=True))
