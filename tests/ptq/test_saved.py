import json
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.ptq.graphs import Net, activation_scales, assert_same_state, mlp, norm, residual_cnn, snapshot
from trtparity import ptq

# Linear(2, 1) calibrated on [[0, 1], [-2, 4]]. This text must open in every release: never edit it.
VERSION_1 = """{"format": "trtparity.histograms", "version": 1,
"inputs": {"tuple": [{"tuple": [{"tensor": [2, 2], "dtype": "float32"}]}, {"dict": {}}]},
"tensors": {"model:input": {"largest": 4.0, "zeros": 1,
    "positive": {"bins": [11263, 12287], "counts": [1, 1]}, "negative": {"bins": [11775], "counts": [1]}}},
"channels": {"model:input": {"axis": -1, "count": 2, "steps": 0.0,
    "sums": [-2.0, 5.0], "squares": [4.0, 17.0], "largest": [2.0, 4.0]}}}"""


def loaded(tmp_path, text):
    (tmp_path / "histograms.json").write_text(text)
    return ptq.Histograms.load(tmp_path / "histograms.json")


@pytest.mark.filterwarnings("ignore::trtparity.ptq.ClippingWarning")
def test_version_1_opens(tmp_path):
    histograms, model = loaded(tmp_path, VERSION_1), nn.Linear(2, 1)
    for options, limit in [({"method": "max"}, 4), ({"method": "percentile", "percentile": 70}, 2)]:
        scales = activation_scales(ptq.quantize(model, histograms, **options))
        assert scales == [pytest.approx(limit / 127, rel=0.005)]
    assert histograms.channels["model:input"].mean.tolist() == [-1, 2.5]


# Commit be7d3f7 wrote both files, from `released_model` and `released_batches`: never edit them.
RELEASED = Path(__file__).with_name("released")
RELEASED_SCALES = json.loads((RELEASED / "scales.json").read_text())


def released_model():
    """Has a tensor of each kind of name. Small integers keep its arithmetic exact on every machine."""

    def forward(m, x):
        x = m.pool(m.stem(x).relu())
        x = m.norm(m.conv(x)) + x
        x = torch.cat([m.conv(x), x], 1)
        return m.head(x.mean((2, 3)))

    convolutions = {"stem": nn.Conv2d(1, 2, 1), "conv": nn.Conv2d(2, 2, 1)}
    model = Net(forward, **convolutions, pool=nn.MaxPool2d(2), norm=norm(2), head=nn.Linear(4, 2))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()) * 3 % 5 - 1.0).view_as(parameter)
    model.norm.running_mean.fill_(1)
    model.norm.running_var.fill_(3)
    model.norm.eps = 1.0
    return model.eval()


def released_batches():
    return (torch.arange(96) * 7 % 23 - 9.0).view(6, 1, 4, 4).split(4)


@pytest.mark.filterwarnings("ignore::trtparity.ptq.ClippingWarning")
@pytest.mark.parametrize("case", RELEASED_SCALES)
def test_a_released_file_gives_the_released_scales(case):
    (format, method), histograms = case.split(), ptq.Histograms.load(RELEASED / "histograms.json")
    program = ptq.quantize(released_model(), histograms, format=format, method=method)
    assert activation_scales(program) == pytest.approx(RELEASED_SCALES[case], rel=1e-6)


def test_calibration_still_counts_what_a_released_file_holds():
    released = ptq.Histograms.load(RELEASED / "histograms.json")
    assert dict(ptq.calibrate(released_model(), released_batches())) == dict(released)


def test_a_save_that_runs_out_of_space_leaves_the_old_file(tmp_path):
    loaded(tmp_path, VERSION_1)
    larger, limits = (
        ptq.Histograms.load(RELEASED / "histograms.json"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*histograms\.json"):
            larger.save(tmp_path / "histograms.json")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == [VERSION_1]


@pytest.mark.parametrize("options", [{}, {"format": "fp8", "method": "percentile", "exclude": "conv1"}])
def test_loaded_histograms_give_the_program_that_the_data_gives(tmp_path, options):
    model, batches = residual_cnn(), torch.randn(8, 3, 8, 8).cumsum(-1).split(4)
    ptq.calibrate(model, batches).save(tmp_path / "h.json")
    restored = ptq.quantize(model, ptq.Histograms.load(tmp_path / "h.json"), **options)
    assert_same_state(snapshot(restored), snapshot(ptq.quantize(model, batches, **options)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VERSION_1.replace('"version": 1', '"version": 2'), "version 2.*upgrade"),
        (VERSION_1[:100], "damaged"),
        (VERSION_1.replace("12287", "99999"), "damaged"),
        (VERSION_1.replace("float32", "load"), "damaged"),
        ("[]", "holds no histograms"),
    ],
    ids=["newer", "truncated", "bin_out_of_range", "no_dtype", "other_json"],
)
def test_an_unusable_file_says_why(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, text)


@pytest.mark.parametrize(
    "layers", [[nn.Linear(8, 5), nn.ReLU(), nn.Linear(5, 4)], [nn.ReLU(), nn.Linear(8, 4)]]
)
def test_histograms_of_another_model_are_refused(layers):
    with pytest.raises(ValueError, match="another model"):
        ptq.quantize(nn.Sequential(*layers), ptq.calibrate(mlp(), [torch.randn(2, 8)]))
