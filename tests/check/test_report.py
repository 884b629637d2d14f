"""What a report says, and how."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import trtparity
from trtparity.testing import assert_parity


class Block(nn.Module):
    def forward(self, x):
        return torch.lgamma(x.abs() + 1)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x):
        x = self.block(x.cumsum(0).exp().sin().cos()).tanh()
        return torch.lgamma(x).sigmoid().double().cumsum(0)


def test_each_node_in_pytorch_says_why():
    settings = {"min_block_size": 3, "torch_executed_ops": {"torch.ops.aten.sigmoid.default"}}
    report = trtparity.check(Mixed(), (torch.rand(4),), **settings)
    assert report.ok
    nodes = {node.name: node for node in report.nodes}
    assert (nodes["cumsum"].outcome, nodes["exp"].outcome) == ("native", "stock")
    why = {
        "lgamma": "no converter",
        "tanh": "min_block_size=3",
        "sigmoid": "torch_executed_ops",
        "cumsum_1": "truncate_double",
    }
    for name, reason in why.items():
        assert nodes[name].outcome == "refused"
        assert reason in nodes[name].reason
    assert nodes["lgamma"].module == "block"
    path, line = nodes["lgamma"].line.rsplit(":", 1)
    assert "torch.lgamma(x.abs()" in Path(path).read_text().splitlines()[int(line) - 1]
    assert "2 x aten.lgamma.default" in str(report)
    with pytest.raises(AssertionError, match="stayed in PyTorch"):
        assert_parity(Mixed(), (torch.rand(4),))
    assert assert_parity(Mixed(), (torch.rand(4),), allow_fallback=True).ok


@pytest.mark.weekly
def test_a_thousand_nodes_fit_a_screen():
    def model(x):
        for index in range(1000):
            x = torch.lgamma(x) if index % 250 == 9 else x.sin()
        return x

    report = trtparity.check(model, (torch.rand(4),))
    lines = str(report).splitlines()
    assert len(report.nodes) == 1000
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 110
    page = report.to_html()
    assert (page.count("<rect") < 400, len(page) < 200_000) == (True, True)


def test_keyword_arguments_and_nested_outputs():
    class Model(nn.Module):
        def forward(self, pair, *, mask, factor=1, unused=None):
            return {"sum": pair[0] + pair[1], "rest": [pair[0] * 2, (mask.cumsum(0) * factor,)]}

    args, kwargs = (
        ((torch.randn(3), torch.randn(3)),),
        {"factor": 3, "mask": torch.tensor([True, False]), "unused": None},
    )
    assert_parity(Model(), args, kwargs=kwargs)
    assert_parity(torch.export.export(Model(), args, kwargs), args, kwargs=dict(reversed(kwargs.items())))


def test_json_round_trip_with_non_finite_values(register):
    register(
        trtparity.converter(torch.ops.aten.relu.default),
        lambda ctx, _, args, __, name: trtparity.Net(ctx, name).unary("SQRT", args[0]),
    )
    report = trtparity.check(lambda x: x.relu(), (torch.tensor([-1.0, 1.0]),), min_block_size=1)
    fields = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (fields["format_version"], fields["ok"], fields["differences"][0]["got"]) == (4, False, "nan")
    assert str(trtparity.Report.from_json(report.to_json())) == str(report)


def test_version_1_opens():
    report = trtparity.Report.from_json((Path(__file__).parent / "report_v1.json").read_text())
    assert (report.ok, report.engines, report.first_divergence.name) == (False, 1, "cumsum")
    assert (report.differences[0].wanted, report.layers[0].quantization) == (16777221, "float")
    with pytest.raises(ValueError, match="upgrade trtparity"):
        trtparity.Report.from_json('{"format_version": 99}')


def test_version_2_opens():
    report = trtparity.Report.from_json((Path(__file__).parent / "report_v2.json").read_text())
    assert (report.ok, report.gpu, report.first_overflow, len(report.runs)) == (True, "12.0", None, 3)
    assert (report.kernels[0].partition, report.exemptions[0].op) == ("_run_on_acc_0", "aten.cumprod.default")
    assert (report.compared, "OK: matches" in report.to_html()) == ("outputs", True)


def test_version_3_opens_and_no_longer_says_that_reordered_outputs_match():
    report = trtparity.Report.from_json((Path(__file__).parent / "report_v3.json").read_text())
    assert (report.ok, report.compared, report.runs[0].error > 0.3) == (True, "nodes", True)
    assert json.loads(report.to_json())["compared"] == "nodes"
    for shown in (str(report), report.to_html()):
        assert ("OK node by node" in shown, "matches eager" in shown) == (True, False)


def test_the_callers_model_program_and_inputs_are_untouched():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))
            self.past, self.total = [0], torch.zeros(1)

        def forward(self, input):
            self.calls.add_(1)
            self.past.append(input)
            if not torch.compiler.is_exporting():
                self.total.add_(1)
            return input.detach().cumsum(0) + self.calls

    model, x = Counter(), torch.ones(3)
    program = torch.export.export(Counter(), (x,))
    graph, random_state = str(program.graph), torch.get_rng_state()
    for each in (model, program):
        report = trtparity.check(each, (x,), min_block_size=1)
        assert (report.engines, report.differences) == (1, [])
    assert model.past == [model.total] == [0]
    assert model.calls == program.state_dict["calls"] == 0
    assert str(program.graph) == graph
    assert torch.equal(x, torch.ones(3))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("model", "args", "options", "error", "message"),
    [
        (nn.ReLU(), torch.ones(2), {}, TypeError, r"as in \(x,\)"),
        ("model.pt2", (), {}, TypeError, "pass a module"),
        (nn.Linear(3, 3), (torch.ones(2),), {}, ValueError, "does not run in eager"),
        (nn.ReLU(), (torch.ones(2),), {"min_blocksize": 1}, TypeError, "did you mean 'min_block_size'"),
    ],
)
def test_bad_input_names_the_way_out(model, args, options, error, message):
    with pytest.raises(error, match=message):
        trtparity.check(model, args, **options)
