"""What `check` advises for a calibrated program."""

import torch
from torch import nn

from tests.ptq.graphs import Net, calls
from trtparity import ptq
from trtparity.testing import assert_parity


def test_the_report_does_not_advise_quantizing_what_stays_in_float():
    def forward(m, x):
        x = m.encoder(x)
        x = torch.einsum("bti,ij->btj", x @ x.mT @ x, m.matrix)
        return m.head(m.recurrent(x)[0])

    parts = {
        "encoder": nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True),
        "matrix": nn.Parameter(torch.randn(16, 16) / 100),
        "recurrent": nn.GRU(16, 16),
    }
    model, x = Net(forward, head=nn.Linear(16, 4), **parts).eval(), torch.randn(2, 5, 16)
    report = assert_parity(ptq.quantize(model, [x], exclude="head"), (x,))
    assert [layer.module for layer in report.layers if "quantize it" in layer.advice] == ["head"]


def test_the_report_still_asks_for_a_skip_that_would_fuse():
    model = Net(
        lambda m, x: m.last((m.first(x) + x.sin()).relu()), first=nn.Linear(16, 16), last=nn.Linear(16, 4)
    )
    x = torch.randn(4, 16)
    program = ptq.quantize(model, [x])
    assert not any(layer.advice for layer in assert_parity(program, (x,)).layers)
    (add,) = calls(program, "add")
    add.update_arg(1, calls(program, "sin")[0])
    program.graph_module.recompile()
    assert ["skip" in layer.advice for layer in assert_parity(program, (x,)).layers] == [False, True, False]
