"""What `build` gives, in TensorRT's own runtime."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import trtparity
from examples.run_engine import Engine
from tests.plugin.models import BEYOND_FLOAT32, MODELS, Positions, assert_equal
from tests.support import export
from trtparity.cli import main

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", MODELS)
def test_the_engine_equals_eager_at_every_size(name):
    model, x = MODELS[name]()
    engine = Engine(trtparity.build(model, (x,), dynamic_shapes=({0: Dim("rows", max=4)},)))
    for rows in (1, 3, 4):
        assert_equal(engine(x=x[:rows])["output0"], model(x[:rows]))


def test_outputs_have_the_models_order_and_uint8_its_own_type():
    def model(x):
        first, second = x.cumsum(0), x.cumsum(0, dtype=torch.uint8)
        return second, first

    x = torch.tensor([200, 100, 7], dtype=torch.uint8)
    outputs = Engine(trtparity.build(model, (x,)))(x=x)
    for index, wanted in enumerate(model(x)):
        assert_equal(outputs[f"output{index}"], wanted)


def test_the_example_runs_the_commands_file(tmp_path):
    torch.export.save(export(Positions(), (BEYOND_FLOAT32,)), tmp_path / "model.pt2")
    assert main(["build", str(tmp_path / "model.pt2"), "-o", str(tmp_path / "model.engine")]) == 0
    command = [sys.executable, "-m", "examples.run_engine", tmp_path / "model.engine"]
    assert (
        "output0: torch.int64 (6,)"
        in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
