"""`ptq.sensitivity`, held to what `ptq.quantize` gives with the same layers left out."""

import io
import math
import sys

import pytest
import torch
from torch import nn

from tests.ptq.graphs import Net, assert_same_state, decibels, mlp, residual_cnn, snapshot
from trtparity import ptq


def quantized_snr(model, batches, **options):
    module = ptq.quantize(model, batches, **options).module()
    return decibels(torch.cat([module(x) for x in batches]), torch.cat([model(x) for x in batches]))


def with_a_bad_layer():
    """The third layer gets one huge channel, and ignores it."""
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))).eval()
    model[1].weight.data[0] *= 60
    model[2].weight.data[:, 0] = 0
    return model


@pytest.mark.parametrize("options", [{}, {"format": "fp8", "method": "max"}], ids=str)
def test_each_row_is_the_error_of_that_layer_alone(options):
    model, batches = residual_cnn(), list(torch.randn(2, 4, 3, 8, 8))
    rows = ptq.sensitivity(model, iter(batches), **options)
    names = {row.module for row in rows}
    assert names == {"stem", "conv1", "conv2", "head"}
    assert [row.snr for row in rows] == sorted(row.snr for row in rows)
    assert rows.snr == pytest.approx(quantized_snr(model, batches, **options), abs=0.01)
    for row in rows[:: 3 if options else 1]:
        alone = quantized_snr(model, batches, exclude=names - {row.module}, **options)
        assert row.snr == pytest.approx(alone, abs=0.01)


def test_the_table_names_the_bad_layer_and_what_to_try():
    model, batches = with_a_bad_layer(), [torch.randn(64, 16)]
    before = snapshot(model)
    rows = ptq.sensitivity(model, batches, method="max", exclude="4")
    assert_same_state(snapshot(model), before)
    assert (rows[0].module, rows.exclude[:2], len(rows)) == ("2", ["4", "2"], 4)
    improved = quantized_snr(model, batches, method="max", exclude=rows.exclude)
    assert improved > rows.snr + 15
    assert str(rows).splitlines()[1].split()[:3] == ["2", f"{rows[0].snr:.1f}", "dB"]
    assert f"exclude={rows.exclude!r}: {improved:.1f} dB" in str(rows)


def test_a_layer_answers_for_the_pool_that_feeds_it():
    """One channel of the pool's input dwarfs the others, and averages to nothing."""
    signs = torch.tensor([500.0, -500.0]).repeat(4) * torch.eye(8)[0].view(8, 1, 1)
    model = Net(
        lambda m, x: m.head((m.conv(x) + signs).mean((2, 3))), conv=nn.Conv2d(3, 8, 1), head=nn.Linear(8, 4)
    )
    first, second = ptq.sensitivity(model, [torch.randn(8, 3, 8, 8)])
    assert (first.module, second.module) == ("head", "conv")
    assert first.snr < second.snr - 15


def test_it_exports_once_for_batches_of_any_shape(monkeypatch):
    exports, export = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *a, **k: exports.append(1) or export(*a, **k))
    batches = [{"input": torch.randn(size, length, 8)} for size, length in [(2, 3), (4, 5), (1, 7)]]
    assert len(ptq.sensitivity(mlp(), batches)) == 2
    assert len(exports) == 1


def test_it_warns_of_batches_that_it_cannot_measure():
    model = Net(lambda m, x: m.layer(x) if len(x) > 2 else -m.layer(x), layer=nn.Linear(8, 4))
    with pytest.warns(UserWarning, match="1 of 2 only calibrate"):
        ptq.sensitivity(model, [torch.randn(4, 8), torch.randn(2, 8)])


def test_a_program_with_a_short_last_batch():
    x = torch.randn(10, 8)
    assert len(ptq.sensitivity(torch.export.export(mlp(), (x[:4],)), x.split(4))) == 2


def test_every_name_excludes_its_layer():
    def forward(m, x):
        x = m.block(m.twice(m.twice(x @ m.matrix)))
        return m.attention(x, x, x)[0]

    block = Net(lambda m, x: m.inner(x @ m.own), own=nn.Parameter(torch.randn(8, 8)), inner=nn.Linear(8, 8))
    parts = {"twice": nn.Linear(8, 8), "block": block, "attention": nn.MultiheadAttention(8, 2)}
    model, x = Net(forward, matrix=nn.Parameter(torch.randn(8, 8)), **parts).eval(), torch.randn(5, 8)
    names = {row.module for row in ptq.sensitivity(model, [x])}
    assert names == {"matrix", "twice", "block.own", "block.inner", "attention"}
    with pytest.warns(UserWarning, match="nothing was quantized"):
        ptq.quantize(model, [x], exclude=names)


def test_embeddings_masks_and_writes():
    def forward(m, ids):
        m.calls.add_(1)
        logits = m.head(m.table(ids.add_(1)))
        return logits.masked_fill(torch.arange(4) == 0, -torch.inf), logits.argmax(-1)

    parts = {"table": nn.Embedding(9, 8), "head": nn.Linear(8, 4), "calls": nn.Buffer(torch.zeros(()))}
    model = Net(forward, **parts)
    rows = ptq.sensitivity(model, [torch.arange(8)], embeddings=True)
    assert {row.module for row in rows} == {"table", "head"}
    assert all(30 < row.snr < math.inf for row in rows)
    assert model.calls == 0


def test_it_shows_progress_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    ptq.sensitivity(mlp(), [torch.randn(4, 8)] * 2)
    assert "Measuring layers: 100%" in terminal.getvalue()


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (mlp(), [], "no batches"),
        (nn.ReLU(), [torch.randn(2, 8)], "nothing to rank"),
        (Net(lambda m, x: m.mlp(x).argmax(1), mlp=mlp()), [torch.randn(2, 8)], "before any argmax"),
    ],
    ids=["no_batches", "no_layers", "no_floats"],
)
def test_bad_input(model, batches, message):
    with pytest.raises(ValueError, match=message):
        ptq.sensitivity(model, batches)
