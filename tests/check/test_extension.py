"""Users' own converters and frontends."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trtparity
from tests.quantize.sources import qdq
from tests.support import build
from trtparity.testing import assert_parity

aten = torch.ops.aten
EXAMPLES = Path(__file__).parents[2] / "examples"


def adding(number):
    return lambda ctx, target, args, kwargs, name: trtparity.Net(ctx, name).binary("SUM", args[0], number)


def converted_cumsum_of(x):
    return build(lambda x: x.cumsum(0), (x,))[0](x).tolist()


def test_the_latest_converter_that_accepts_wins_and_ours_come_last(register):
    def only(length):
        return lambda node, settings: None if node.meta["val"].numel() <= length else "too long"

    register(trtparity.converter(aten.cumsum.default, check=only(2)), adding(10))
    with trtparity.enabled():
        register(trtparity.converter(aten.cumsum, check=only(1)), adding(20))
        results = [converted_cumsum_of(torch.ones(length, dtype=torch.int64)) for length in (1, 2, 3)]
    assert results == [[21], [11, 11], [1, 2, 3]]


def test_a_refused_node_does_not_reach_the_stock_converter(register):
    register(trtparity.converter(aten.relu.default, check=lambda node, settings: "not today"), adding(1))
    report = assert_parity(lambda x: x.sin().relu(), (torch.randn(3),), allow_fallback=True)
    assert [(node.outcome, node.reason) for node in report.nodes] == [("stock", ""), ("refused", "not today")]


def test_unregister_uncovers_the_stock_converter():
    convert = trtparity.converter(aten.relu.default)(adding(1))
    with trtparity.enabled():
        assert not trtparity.check(torch.nn.ReLU(), (torch.randn(3),), min_block_size=1).ok
        trtparity.unregister(convert)
        assert assert_parity(torch.nn.ReLU(), (torch.randn(3),)).nodes[0].outcome == "stock"
    with pytest.raises(ValueError, match="not registered"):
        trtparity.unregister(convert)


def refuses(*args):
    raise trtparity.Refusal("not today")


def test_a_frontend_that_refuses_falls_back_to_ours(register):
    register(trtparity.frontend("quantized_decomposed::quantize_per_tensor"), refuses)
    assert_parity(lambda x: qdq(x, 0.1), (torch.randn(3),))


def test_a_frontends_refusal_is_the_nodes_reason(register):
    register(trtparity.frontend(aten.relu.default), refuses)
    report = assert_parity(lambda x: x.sin().relu(), (torch.randn(3),), allow_fallback=True)
    assert report.nodes[1].reason == "not today"


def test_a_frontend_may_use_dynamic_sizes(register):
    register(
        trtparity.frontend(aten.relu.default),
        lambda x: x.reshape(x.shape[0] * 2, 2).clamp(min=0).reshape(x.shape),
    )
    report = assert_parity(
        torch.nn.ReLU(), (torch.randn(3, 4),), dynamic_shapes=({0: torch.export.Dim("n", max=5)},)
    )
    assert {node.source_op for node in report.nodes} == {"aten.relu.default"}


def test_a_frontend_may_transpose(register):
    register(trtparity.frontend(aten.relu.default), lambda x: x.t().clamp(min=0).t())
    assert_parity(torch.nn.ReLU(), (torch.randn(3, 4),))


@pytest.mark.parametrize(
    ("lower", "message"),
    [(lambda x: x.half(), "returned torch.float16"), (lambda x: 1 / 0, "ZeroDivisionError")],
)
def test_a_faulty_frontend_is_a_finding(register, lower, message):
    register(trtparity.frontend(aten.relu.default), lower)
    (failure,) = trtparity.check(torch.nn.ReLU(), (torch.randn(3),)).failures
    assert failure.node == "relu"
    assert message in failure.message


def test_registering_something_that_is_no_op():
    with pytest.raises(TypeError, match="not an operator"):
        trtparity.converter(torch.relu)
    with pytest.raises(ValueError, match="names no operator"):
        trtparity.frontend("relu")


def test_the_examples_and_an_installed_extension(tmp_path):
    """The converter example, installed as a package would be, loads through its entry point."""
    assert len((EXAMPLES / "custom_converter.py").read_text().splitlines()) < 30
    (metadata := tmp_path / "softsign-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: softsign\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[trtparity.extensions]\nsoftsign = custom_converter\n")
    script = (
        "import sys, trtparity; trtparity.enable(); sys.modules['custom_converter'].test_softsign();"
        "import custom_frontend; custom_frontend.test_snap();"
        "import custom_repair; custom_repair.test_topk()"
    )
    path = os.pathsep.join([str(tmp_path), str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])])
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": path}, check=True)


@pytest.mark.parametrize(
    "operand", [torch.ones(4), torch.ones(1, 4).long(), torch.ones(1, 3)], ids=["rank", "dtype", "shape"]
)
def test_a_layer_that_tensorrt_rejects_later_names_its_line(register, operand):
    def convert(ctx, target, args, kwargs, name):
        net = trtparity.Net(ctx, name)
        return net.binary("PROD", args[0], net.tensor(operand))

    register(trtparity.converter(aten.neg.default), convert)
    (failure,) = trtparity.check(lambda x: -x, (torch.ones(2, 4),), min_block_size=1).failures
    assert f"test_extension.py:{convert.__code__.co_firstlineno + 2}" in failure.message


def test_a_fraction_beside_integers_is_an_error(register):
    def convert(ctx, target, args, kwargs, name):
        return trtparity.Net(ctx, name).binary("PROD", args[0], -1.5)

    register(trtparity.converter(aten.neg.default), convert)
    report = trtparity.check(lambda x: -x, (torch.arange(4),), min_block_size=1)
    assert "torch.int64 cannot hold -1.5" in report.failures[0].message
