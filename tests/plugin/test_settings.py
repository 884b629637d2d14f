"""Torch-TensorRT's own settings mean the same with the plugin on."""

import pytest
import torch

from tests.plugin.models import MODELS, QuantizedLinear, WithRefusedNodes, assert_equal, qd
from trtparity._host import releases
from trtparity.testing import assert_parity

each_partitioner = pytest.mark.parametrize("fast", [True, False], ids=["fast", "global"])


def refused(report):
    return {node.op: node.reason for node in report.nodes if node.outcome == "refused"}


@each_partitioner
@pytest.mark.parametrize("spelling", [lambda op: op, "torch.ops.{}".format], ids=["op", "name"])
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("cumsum", torch.ops.aten.cumsum.default),
        ("quantized", qd.quantize_per_tensor.default),
        ("quantized", torch.ops.trtparity.dequantize.default),
    ],
    ids=str,
)
def test_torch_executed_ops(name, op, spelling, fast):
    model, x = MODELS[name]()
    settings = {"torch_executed_ops": {spelling(op)}, "use_fast_partitioner": fast}
    report = assert_parity(model, (x,), allow_fallback=True, **settings)
    assert list(refused(report)) == [str(op)]
    assert "torch_executed_ops" in refused(report)[str(op)]


def test_torch_executed_modules():
    if releases.is_before(2, 15):
        pytest.skip("this Torch-TensorRT ignores torch_executed_modules")
    model = torch.nn.Sequential(QuantizedLinear(), torch.nn.Tanh())
    listed = [f"{QuantizedLinear.__module__}.QuantizedLinear"]
    report = assert_parity(model, (torch.randn(4, 32),), allow_fallback=True, torch_executed_modules=listed)
    assert [node.op for node in report.nodes if node.partition] == ["aten.tanh.default"]


@each_partitioner
def test_refused_nodes_run_between_engines(fast):
    report = assert_parity(
        WithRefusedNodes(), (torch.randn(4, 32),), allow_fallback=True, use_fast_partitioner=fast
    )
    assert report.engines == 2
    assert {"aten.cumsum.default", "trtparity.dequantize.default"} <= set(refused(report))


@each_partitioner
def test_weights_stay_constants_in_the_engine_that_reads_them(fast):
    first, second = QuantizedLinear(features=32), QuantizedLinear()
    model = torch.nn.Sequential(first, torch.nn.Tanh(), second)
    settings = {"torch_executed_ops": {torch.ops.aten.tanh.default}, "use_fast_partitioner": fast}
    report = assert_parity(model, (torch.randn(4, 32),), allow_fallback=True, **settings)
    assert report.engines == 2
    assert report.constants["INT8"] == first.codes.numel() + second.codes.numel()


@each_partitioner
def test_uint8_codes_stay_in_the_engine(fast):
    def model(x):
        codes = qd.quantize_per_tensor(x, 2**-5, 100, 0, 255, torch.uint8)
        return qd.dequantize_per_tensor(codes, 2**-5, 100, 0, 255, torch.uint8)

    assert assert_parity(model, (torch.randn(8),), use_fast_partitioner=fast).engines == 1


def test_what_reads_a_refused_float64_result_stays_with_it():
    def model(x):
        return ((x + 1).cumsum(0, dtype=torch.float64) * 2).float().relu()

    report = assert_parity(model, (torch.randn(6),), allow_fallback=True)
    assert list(refused(report)) == ["aten.cumsum.default", "aten.mul.Tensor", "aten._to_copy.default"]
    assert all("truncate_double=True" in reason for reason in refused(report).values())


@each_partitioner
@pytest.mark.parametrize("name", MODELS)
def test_require_full_compilation(name, fast):
    model, x = MODELS[name]()
    report = assert_parity(model, (x,), require_full_compilation=True, use_fast_partitioner=fast)
    assert report.engines == 1


@each_partitioner
def test_require_full_compilation_fails_on_a_refused_node(fast, torch_tensorrt, partitions):
    x = torch.randn(4, 32)
    program = torch.export.export(WithRefusedNodes(), (x,))
    with pytest.raises((AssertionError, ValueError), match="require_full_compilation"):
        torch_tensorrt.dynamo.compile(
            program,
            arg_inputs=[x],
            require_full_compilation=True,
            use_fast_partitioner=fast,
            min_block_size=1,
        )
    assert partitions == []


def test_dryrun_counts_our_nodes_and_builds_nothing(torch_tensorrt, partitions, tmp_path):
    model, x, path = WithRefusedNodes(), torch.randn(4, 32), tmp_path / "dryrun.txt"
    program = torch.export.export(model, (x,))
    module = torch_tensorrt.dynamo.compile(program, arg_inputs=[x], dryrun=str(path), min_block_size=1)
    assert partitions == []
    assert_equal(module(x), model(x))
    summary = path.read_text()
    assert "torch.ops.aten.cumsum.default: 1" in summary
    assert "trtparity.quantize.default:" not in summary


def test_a_small_block_goes_back_to_pytorch_and_still_runs(torch_tensorrt, partitions):
    model, x = MODELS["quantized"]()
    module = torch_tensorrt.dynamo.compile(
        torch.export.export(model, (x,)), arg_inputs=[x], min_block_size=50
    )
    assert partitions == []
    assert_equal(module(x), model(x))


def test_a_saved_graph_with_our_ops_loads(torch_tensorrt, partitions, tmp_path):
    """What a compiled module keeps in PyTorch is saved this way."""
    model, x = WithRefusedNodes(), torch.randn(4, 32)
    lowered = torch_tensorrt.dynamo.compile(
        torch.export.export(model, (x,)), arg_inputs=[x], min_block_size=50
    )
    torch.export.save(torch.export.export(lowered, (x,)), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert torch.ops.trtparity.dequantize.default in {node.target for node in loaded.graph.nodes}
    assert_equal(loaded.module()(x), model(x))
