"""The plan in the report."""

import json

import pytest
import torch
from torch.export import Dim

import trtparity
from tests.kernels.layers import weight
from trtparity._host.builder import kernel_plan
from trtparity.testing import assert_parity


def test_a_kernel_counts_each_of_its_tensors_once():
    report = assert_parity(lambda x, y: (x + y).relu(), (torch.randn(8, 100), torch.randn(100).half()))
    assert report.bytes_moved == sum(kernel.bytes_moved for kernel in report.kernels)
    (kernel,) = assert_parity(lambda x: x.exp(), (torch.randn(8, 100).half(),)).kernels
    assert (kernel.reads, kernel.writes, kernel.nodes) == (["float16"], ["float16"], ["exp"])
    assert kernel.bytes_moved == 2 * 8 * 100 * 2


def test_every_engine_counts():
    x, both = torch.randn(8, 100), lambda x: x.exp().sin().cos()
    report = trtparity.check(both, (x,), min_block_size=1, torch_executed_ops={"torch.ops.aten.sin.default"})
    assert len({kernel.partition for kernel in report.kernels}) == report.engines == 2
    assert report.bytes_moved == 4 * x.nbytes


def test_activation_memory_holds_an_expanded_weight():
    w = weight("int8", 2048, 2048, groups=8)
    report = assert_parity(lambda x: x @ w().T, (torch.randn(2, 2048).half(),), prefer="size")
    assert report.activation_bytes >= 2048 * 2048 * 2


@pytest.mark.parametrize("length", [3, 50])
def test_dynamic_sizes_count_as_given(length):
    x, sizes = torch.randn(2, length, 64), ({0: Dim("batch", max=4), 1: Dim("length", max=64)},)
    assert assert_parity(lambda x: x.cumsum(1), (x,), dynamic_shapes=sizes).bytes_moved == 2 * x.nbytes
    layer = torch.nn.Linear(64, 256, bias=False)
    moved = assert_parity(layer, (x,), dynamic_shapes=sizes).bytes_moved
    assert moved == pytest.approx(x.nbytes + layer.weight.nbytes + layer(x).nbytes, abs=16)


def test_a_log_in_other_words_makes_the_plan_unknown(monkeypatch):
    read = kernel_plan.from_log
    monkeypatch.setattr(
        kernel_plan, "from_log", lambda log: read([m.replace("Datatype", "Kind") for m in log])
    )
    monkeypatch.setattr(kernel_plan, "from_inspector", lambda *_: None)
    report = assert_parity(torch.nn.Linear(8, 8), (torch.randn(2, 8),))
    assert (report.kernels, report.bytes_moved, report.activation_bytes) == ([], None, None)
    assert report.layers[0].reads == []
    assert "unknown" in str(report)


def test_the_plan_is_saved_with_the_report():
    w = weight("int8", groups=4)
    report = assert_parity(lambda x: x @ w().T, (torch.randn(2, 128).half(),))
    assert json.loads(report.to_json())["format_version"] == 4
    assert report.kernels
    assert report.warnings
    assert trtparity.Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_cumsum_is_one_kernel_on_any_axis(axis):
    x = torch.randn(4, 32, 8)
    report = assert_parity(lambda x: x.cumsum(axis), (x,))
    assert (len(report.kernels), report.bytes_moved) == (1, 2 * x.nbytes)


def test_a_short_scan_reads_nothing_but_its_input():
    x = torch.randn(64, 16)
    report = assert_parity(lambda x: x.cummax(1), (x,))
    assert report.bytes_moved == x.nbytes + sum(each.nbytes for each in x.cummax(1))


SUMS = {
    "two_tensors": (lambda x, y: (x.cumsum(0), y.cumsum(1)), 0),
    "one_axis": (lambda x, y: (x.cumsum(0) + y, x.cumsum(-3)), 0),
    "in_a_row": (lambda x, y: x.cumsum(0).cumsum(1) + y, 0),
    "twins": (lambda x, y: (x.cumsum(0) + y, x.cumsum(2)), 2),
    "twins_once_merged": (lambda x, y: ((x + y).cumsum(0), ((x + y) * 1).cumsum(1)), 4),
}


@pytest.mark.parametrize(("model", "transposes"), SUMS.values(), ids=list(SUMS))
def test_only_sums_that_could_merge_are_transposed(model, transposes):
    report = assert_parity(model, (torch.randn(4, 4, 4), torch.randn(4, 4, 4)))
    assert sum(node.layers.count("SHUFFLE") for node in report.nodes if "cumsum" in node.op) == transposes


def test_a_layer_in_pytorch_is_not_native():
    def model(x, y):
        scale = torch.full((1, 1), 0.1)
        x, y = (trtparity.dequantize(trtparity.quantize(each, scale), scale) for each in (x, y))
        return torch.mm(x, y)

    args, outside = (torch.randn(8, 8), torch.randn(8, 8)), {"torch.ops.aten.mm.default"}
    (layer,) = assert_parity(model, args, torch_executed_ops=outside, allow_fallback=True).layers
    assert (layer.quantization, layer.advice) == ("emulated", "it runs in PyTorch, on floats")
