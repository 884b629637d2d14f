"""The rows that a kernel touches, its multiply-adds, and the float model beside a quantized one."""

import copy
import re

import pytest
import torch
from torch.export import Dim
from torch.nn import (
    GLU,
    Conv1d,
    Conv2d,
    ConvTranspose2d,
    Embedding,
    GroupNorm,
    Hardswish,
    Linear,
    ReLU,
    Sequential,
    SiLU,
    Tanh,
    functional,
)
from torch.utils.flop_counter import FlopCounterMode

import trtparity
from tests.beside_eager import assert_matches_eager
from trtparity import Report
from trtparity._host import releases
from trtparity.testing import assert_parity


def int4(model, **options):
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(
        model := copy.deepcopy(model), ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), **options
    )
    return model


def test_a_gather_counts_the_rows_that_it_reads():
    table, ids = Embedding(1000, 64), torch.tensor([3, 5])
    given = ids.nbytes + 1  # and the flag that says whether they are in range
    assert assert_parity(table, (ids,)).bytes_moved == given + 2 * (2 * 64 * 4)
    narrow = int4(table, filter_fn=lambda *_: True)
    assert assert_parity(narrow, (ids,)).bytes_moved == given + 2 * (32 + 2 * 4) + 2 * 64 * 4


def test_a_scatter_counts_its_rows_and_its_copies():
    x, new = torch.zeros(1000, 64), torch.ones(2, 64)
    report = assert_parity(
        lambda x, at, new: x.sin().index_copy(0, at, new).cos(), (x, torch.tensor([7, 1]), new)
    )
    assert 4 * x.nbytes < report.bytes_moved < 4.1 * x.nbytes  # a whole target would make it 6


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases do not convert the CPU's attention")
def test_multiply_adds_are_pytorchs_own_count():
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.images = Sequential(Conv2d(4, 8, 3, groups=2), ConvTranspose2d(8, 6, 2, stride=2))
            self.rows = Linear(12, 16)

        def forward(self, x):
            x = self.rows(self.images(x))
            return functional.scaled_dot_product_attention(x, x[:, :, :5], x[:, :, 5:10]) @ x.mT

    model, x = Mixed().half(), torch.randn(3, 4, 8, 8).half()
    with (
        FlopCounterMode(display=False) as counter,
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        model(x)
    for shapes in (None, ({0: Dim("batch", max=8)},)):
        report = assert_parity(model, (x,), dynamic_shapes=shapes, sizes="given")
        assert report.multiply_adds == {"float16": counter.get_total_flops() // 2}


def test_the_float_figures_are_those_of_the_float_model():
    model, x = Sequential(Linear(256, 256), ReLU(), Linear(256, 256)).half(), torch.randn(4, 256).half()
    floats, plain = assert_parity(model, (x,)), assert_parity(int4(model), (x,))
    report = assert_parity(int4(model), (x,), against_float=True)
    assert (plain.float_bytes_moved, report.bytes_moved) == (None, plain.bytes_moved)
    assert (report.float_bytes_moved, report.float_multiply_adds) == (
        floats.bytes_moved,
        floats.multiply_adds,
    )
    assert report.float_engine_bytes == pytest.approx(floats.engine_bytes, rel=0.05)
    assert not report.warnings
    for shown in (" ".join(str(report).split()), report.to_html()):
        assert f"moved a call (quantized: {report.bytes_moved / floats.bytes_moved:.0%})" in shown
    assert Report.from_json(report.to_json()) == report


@pytest.mark.parametrize("is_fast", [True, False], ids=["fast", "global"])
def test_each_engine_of_a_split_model_reads_its_weights_narrow(is_fast):
    model, x = Sequential(Linear(256, 256), Tanh(), Linear(256, 256)).half(), torch.randn(4, 256).half()
    settings = {"torch_executed_ops": {"torch.ops.aten.tanh.default"}, "use_fast_partitioner": is_fast}
    report = assert_matches_eager(int4(model), (x,), allow_fallback=True, **settings)
    assert (report.engines, report.warnings) == (2, [])
    assert [each.reads for each in report.layers] == [["float16", "int4"]] * 2


def test_int8_on_both_factors_is_int8_arithmetic():
    model, x = Linear(256, 128).half(), torch.randn(16, 256).half()
    report = assert_parity(trtparity.ptq.quantize(model, [(x,)], method="max"), (x,), against_float=True)
    count = 16 * 256 * 128
    assert (report.multiply_adds, report.float_multiply_adds) == ({"int8": count}, {"float16": count})
    assert report.float_bytes_moved == assert_parity(model, (x,)).bytes_moved


@pytest.mark.convolution
def test_convolutions_move_no_more_than_float_ones_or_say_so(int8_convolution, caplog):
    layers = Conv2d(16, 96, 1), ReLU(), Conv2d(96, 96, 3, padding=1, groups=96), ReLU(), Conv2d(96, 16, 1)
    model, x = Sequential(Conv2d(16, 16, 3), ReLU(), *layers).half(), torch.randn(8, 16, 30, 30).half()
    program = trtparity.ptq.quantize(model, [(x,)], method="max")
    fast = assert_parity(program, (x,), against_float=True, gpu="8.6")
    assert fast.time_against_float < (0.95 if int8_convolution else 1.01)
    assert "slower than float ones" not in caplog.text
    small = assert_parity(program, (x,), prefer="size", against_float=True, gpu="8.6")
    assert f"{small.time_against_float:.2f} times as long as the float one" in small.warnings[-1]
    assert ("slower than float ones" if int8_convolution else "expanded to floats") in caplog.text
    assert "slower than float ones" not in "".join(small.warnings)


@pytest.mark.convolution
def test_a_convolution_that_waits_for_its_arithmetic_stays_in_int8(int8_convolution):
    model, x = Sequential(Conv2d(128, 128, 3, padding=1), ReLU()).half(), torch.randn(2, 128, 24, 24).half()
    report = assert_parity(trtparity.ptq.quantize(model, [(x,)], method="max"), (x,), against_float=True)
    assert set(report.multiply_adds) == {"int8" if int8_convolution else "float16"}
    if int8_convolution:
        assert (report.time_against_float < 1, report.warnings) == (True, [])


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_the_float_figures_leave_out_a_librarys_scales(config):
    ao = pytest.importorskip("torchao.quantization")
    model, x = Sequential(Linear(256, 512), ReLU(), Linear(512, 256)).half(), torch.randn(2, 64, 256).half()
    floats = assert_parity(model, (x,))
    ao.quantize_(model, getattr(ao, config)(set_inductor_config=False))
    report = assert_parity(model, (x,), against_float=True)
    assert report.float_bytes_moved == pytest.approx(floats.bytes_moved, rel=0.02)


def test_common_blocks_move_what_stock_moves():
    blocks = Sequential(Conv2d(32, 32, 1), Hardswish(), GroupNorm(4, 32), SiLU(), Conv2d(32, 32, 3)).half()
    args = (torch.randn(2, 32, 16, 16).half(),)
    stock = trtparity.check(blocks, args, stock=True, min_block_size=1)
    assert assert_parity(blocks, args).bytes_moved == stock.bytes_moved


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gates_that_are_spelt_out_move_what_stock_moves(dtype):
    from transformers.activations import NewGELUActivation

    blocks = Sequential(Linear(128, 512), NewGELUActivation(), Linear(512, 128), Conv1d(32, 64, 1), GLU(1))
    blocks, args = blocks.to(dtype), (torch.randn(4, 32, 128).to(dtype),)
    stock = trtparity.check(blocks, args, stock=True, min_block_size=1)
    assert assert_matches_eager(blocks, args).bytes_moved <= 1.005 * stock.bytes_moved


def test_a_step_of_such_a_gate_keeps_its_shape_for_other_readers():
    layer = Linear(8, 16).half()

    def model(x, y):
        scaled = 0.3 * (z := layer(x))
        return z, scaled, (scaled.tanh() * z).sum(1), torch.where(z > 0, scaled, z) + y

    assert_matches_eager(model, (torch.randn(2, 3, 8).half(), torch.randn(3, 16).half()))


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases do not convert the CPU's attention")
def test_the_report_names_unfused_attention_and_uncounted_work():
    def model(x, y):
        attend = functional.scaled_dot_product_attention
        return attend(x, x, x), attend(y, y, y).erfc()

    args = torch.randn(1, 1, 512, 320).half(), torch.randn(1, 4, 512, 64).half()
    report = assert_parity(
        model, args, allow_fallback=True, torch_executed_ops={"torch.ops.aten.erfc.default"}
    )
    (warning,) = report.warnings
    assert all(words in warning for words in ("1 attention", "did not fuse", "heads up to 256"))
    assert "1 node in PyTorch is not counted" in " ".join(str(report).split())


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases do not convert the CPU's attention")
def test_a_repairs_cost_is_its_own_kernels_without_the_layer_that_it_wraps():
    def model(query, key, mask):
        return functional.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)

    args = (
        torch.randn(1, 8, 4, 64).half(),
        torch.randn(1, 2, 2048, 64).half(),
        torch.rand(1, 1, 4, 2048) > 0.5,
    )
    shown = " ".join(str(assert_parity(model, args)).split())
    assert re.search(r"zero_fully_masked_rows \([^)]*\) first", shown)
    remainders = " ".join(str(assert_parity(lambda x: x % 3, (torch.randn(1000),))).split())
    assert re.search(r"exact_float_remainder .* \(1 kernel of its own, \d+ kB moved\)", remainders)


def test_a_scatter_at_a_dynamic_count_of_positions_has_known_bytes():
    def model(cache, at, new):
        return cache.sin().index_copy(2, at, new).cos()

    count = Dim("count", max=8)
    args = torch.zeros(1, 2, 32, 64), torch.tensor([7, 1, 3, 4]), torch.ones(1, 2, 4, 64)
    static = assert_parity(model, args)
    report = assert_parity(model, args, dynamic_shapes=(None, {0: count}, {2: count}), sizes="given")
    assert report.bytes_moved == pytest.approx(static.bytes_moved, rel=0.1)
