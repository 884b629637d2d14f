import copy
import cProfile
import io
import pstats
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.data import DataLoader, TensorDataset

from tests.ptq.graphs import (
    Net,
    activation_scales,
    assert_same_state,
    decibels,
    mlp,
    norm,
    residual_cnn,
    snapshot,
)
from trtparity import ptq


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(20, 8), nn.Linear(8, 3)

    def forward(self, ids, mask, gain=1.0):
        values = (self.table(ids) * mask[..., None] * gain).reshape(ids.shape[0] * ids.shape[1], 8)
        return {"logits": self.linear(values)}


def run_python(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_linear_layer_matches_fake_quantization(format):
    def rounded(x, largest):
        if format == "int8":
            return (x / (largest / 127)).round() * (largest / 127)
        return (x / (largest / 448)).to(torch.float8_e4m3fn).float() * (largest / 448)

    layer, x = nn.Linear(8, 4), torch.randn(16, 8)
    weight = rounded(layer.weight.data, layer.weight.data.abs().amax(1, keepdim=True))
    expected = nn.functional.linear(rounded(x, x.abs().max()), weight, layer.bias)
    torch.testing.assert_close(ptq.quantize(layer, [x], format=format, method="max").module()(x), expected)


@pytest.mark.parametrize(("dtype", "format"), [(torch.float16, "fp8"), (torch.bfloat16, "int8")])
def test_half_precision_models(dtype, format):
    model, x = residual_cnn().to(dtype), torch.randn(4, 3, 8, 8, dtype=dtype)
    actual = ptq.quantize(model, [x, x * 2], format=format).module()(x)
    assert actual.dtype == dtype
    assert decibels(actual, model(x)) > 20


@pytest.mark.parametrize("rows", [9, 11])
def test_a_loader_with_a_short_last_batch_counts_every_value_once(rows):
    model, data = residual_cnn(), torch.randn(rows, 3, 8, 8)
    actual, whole = (ptq.calibrate(model, DataLoader(TensorDataset(data), size)) for size in (4, rows))
    assert {name: h.total for name, h in actual.items()} == {name: h.total for name, h in whole.items()}
    assert actual["stem:input"].total == data.numel()


def test_keyword_batches_of_many_shapes_in_any_order():
    model, shapes = TwoInputs(), [(4, 5), (4, 7), (1, 3), (4, 5), (6, 9), (2, 2)]
    batches = [{"ids": torch.randint(20, s), "mask": torch.rand(s) * (i + 1)} for i, s in enumerate(shapes)]
    batches[3:] = [dict(reversed(batch.items())) for batch in batches[3:]]
    program = ptq.quantize(model, iter(batches), method="max")
    largest = max((model.table(b["ids"]) * b["mask"][..., None]).abs().max().item() for b in batches)
    assert activation_scales(program) == [pytest.approx(largest / 127)]
    assert decibels(program.module()(**batches[3])["logits"], model(**batches[3])["logits"]) > 25


@pytest.mark.parametrize("rows", [3, 11])
def test_a_program_of_fixed_shape_takes_batches_of_another_size(rows):
    first, last = torch.randn(4, 8), torch.randn(rows, 8)
    last[-1, 0] = 50
    source = torch.export.export(mlp(), (first,))
    before, text = snapshot(source), str(source)
    assert activation_scales(ptq.quantize(source, [first, last], method="max"))[0] == pytest.approx(50 / 127)
    assert_same_state(snapshot(source), before)
    assert str(source) == text


def test_batches_are_not_kept():
    alive = []

    def batches():
        for _ in range(12):
            batch = torch.randn(4, 8)
            alive.append(weakref.ref(batch))
            assert sum(reference() is not None for reference in alive) <= 2
            yield batch

    ptq.quantize(mlp(), batches())
    assert len(alive) == 12


def test_the_model_and_the_batches_stay_as_they_were():
    def forward(m, x):
        m.calls.add_(1)
        return m.body(x.mul_(2))

    model, x = (
        Net(forward, body=residual_cnn().train(), calls=nn.Buffer(torch.zeros(1))),
        torch.randn(4, 3, 8, 8),
    )
    model.body.head.eval()
    before, modes, data = snapshot(model), [m.training for m in model.modules()], x.clone()
    program = ptq.quantize(model, [x, x[:2]])
    assert program.state_dict["calls"] == 0
    assert decibels(program.module()(x.clone()), copy.deepcopy(model.body).eval()(2 * x)) > 30
    for tensor in program.state_dict.values():
        tensor.data.zero_()
    assert_same_state(snapshot(model), before)
    assert [m.training for m in model.modules()] == modes
    assert torch.equal(x, data)


@pytest.mark.weekly
def test_dynamic_programs_load_in_a_new_process(tmp_path):
    model, x, shapes = residual_cnn(), torch.randn(7, 3, 8, 8), ({0: Dim("batch", max=32)},)
    for format in ("int8", "fp8"):
        program = ptq.quantize(model, x.split(4), format=format, dynamic_shapes=shapes)
        assert [bounds.upper for bounds in program.range_constraints.values()] == [32]
        assert decibels(program.module()(x), model(x)) > 20
        torch.export.save(program, tmp_path / f"{format}.pt2")
        torch.save((x, program.module()(x)), tmp_path / f"{format}.pt")
    code = """
import sys, torch, trtparity
for format in ("int8", "fp8"):
    x, expected = torch.load(f"{sys.argv[1]}/{format}.pt")
    assert torch.equal(torch.export.load(f"{sys.argv[1]}/{format}.pt2").module()(x), expected)
"""
    run_python(code, tmp_path)


def test_a_loaded_program_keeps_its_dynamic_shapes():
    model, file, x = mlp(), io.BytesIO(), torch.randn(9, 8)
    torch.export.save(torch.export.export(model, (x[:4],), dynamic_shapes=({0: Dim("n")},)), file)
    program = ptq.quantize(torch.export.load(file), x.split(5))
    assert decibels(program.run_decompositions().module()(x), model(x)) > 30


def test_calibration_needs_only_pytorch():
    code = """
import sys
sys.modules["torchao"] = sys.modules["tqdm"] = None
from trtparity import ptq
import torch
assert ptq.histogram_moments([1, 1], [0.0, 2.0, 4.0]) == (2, 1)
print(ptq.quantize(torch.nn.Linear(2, 2), [torch.ones(2, 2)]).graph)
assert not any("tensorrt" in name.partition(".")[0] for name in sys.modules)
"""
    assert "trtparity.quantize" in run_python(code)


@pytest.mark.parametrize("terminal", [True, False])
def test_one_progress_bar_shows_on_a_terminal_only(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    ptq.quantize(mlp(), torch.randn(5, 8).split(2))  # the short batch needs a second graph
    assert ("Calibrating" in stream.getvalue()) == terminal
    assert stream.getvalue().count("\n") == terminal


def test_each_further_layer_adds_the_same_work():
    def function_calls(depth):
        blocks = (nn.Sequential(nn.Linear(4, 4), norm(4, nn.BatchNorm1d)) for _ in range(depth))
        with cProfile.Profile() as profile:
            ptq.complete_groups(ptq.quantize(nn.Sequential(*blocks), [torch.randn(8, 4)], method="max"))
        # PyTorch's unflatten.py scans the sibling modules for each weight.
        counted = (str(Path(ptq.__file__).parent), torch.export.unflatten.__code__.co_filename)
        rows = pstats.Stats(profile).stats.items()
        return sum(row[1] for (file, _, _), row in rows if file.startswith(counted))

    two, four, six = map(function_calls, (2, 4, 6))
    assert six - four == four - two > 0


def test_state_of_every_kind_keeps_its_name():
    def forward(m, x):
        m.calls.add_(1)
        return m.second(m.first(x) * m.gain + m.offset)

    inner = Net(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8), gain=torch.rand(8))
    inner.calls, inner.offset = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.rand(8), persistent=False)
    inner.second.weight = inner.first.weight
    model, x = nn.Sequential(inner), torch.randn(16, 8)
    program = ptq.quantize(model, [x], method="max")
    assert {"0.calls", "0.first.bias"} <= program.state_dict.keys()
    assert program.constants.keys() == {"0.gain", "0.offset"}
    assert decibels(program.module()(x), model(x)) > 30
    assert program.state_dict["0.calls"] == 1


def test_a_weight_that_torchao_quantized_stays_in_its_module():
    torchao, model, x = pytest.importorskip("torchao.quantization"), mlp(), torch.randn(16, 8)
    torchao.quantize_(model[0], torchao.Int8WeightOnlyConfig())
    program = ptq.quantize(model, [x], method="max")
    narrow = [name for name, tensor in program.state_dict.items() if tensor.dtype == torch.int8]
    assert sorted(name.partition(".")[0] for name in narrow) == ["0", "2"]
    assert decibels(program.module()(x), model(x)) > 30


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_a_value_that_is_not_finite_names_batch_and_tensor(value, word):
    batches, model = list(torch.randn(3, 4, 8)), mlp().train()
    batches[2][1, 1] = value
    with pytest.raises(ValueError, match=f"batch 2 .* {word} into the tensor '0:input'"):
        ptq.quantize(model, batches)
    assert model.training


def test_an_overflow_inside_the_model_names_the_inner_tensor():
    model = mlp().half()
    model[0].weight.data.fill_(1000)
    with pytest.raises(ValueError, match=r"batch 0 .* infinity into the tensor '2:input'"):
        ptq.quantize(model, [torch.full((2, 8), 100.0).half()])


X = torch.ones(2, 8)
BAD = {
    "no_batches": (iter(()), {}, ValueError, "no batches"),
    "bare_tensor": (X, {}, TypeError, r"pass \[batch\]"),
    "numpy_batch": ([X.numpy()], {}, TypeError, "batch 0 is a ndarray"),
    "labels": ([(X, X)], {}, ValueError, "drop labels"),
    "wrong_width": ([X, X[:, :3]], {}, ValueError, r"batch 1, with shapes \[\(2, 3\)\]"),
    "format": ([X], {"format": "int4"}, ValueError, "'int8' or 'fp8'"),
    "method": ([X], {"method": "entropy"}, ValueError, "unknown method"),
    "int8_distribution": ([X], {"method": "distribution"}, ValueError, "format='fp8'"),
    "percentile": ([X], {"method": "percentile", "percentile": 101}, ValueError, "at most 100"),
    "stray_percentile": ([X], {"percentile": 99}, ValueError, "method='percentile'"),
    "stray_scenario": ([X], {"scenario": "p3"}, ValueError, "method='distribution'"),
}


@pytest.mark.parametrize(("batches", "options", "error", "message"), BAD.values(), ids=list(BAD))
def test_bad_input(batches, options, error, message):
    with pytest.raises(error, match=message):
        ptq.quantize(mlp(), batches, **options)
