"""No file holds the data that a model was calibrated or checked on."""

import json
import zipfile

import torch
from torch import nn

import trtparity
from trtparity import ptq
from trtparity.cli import main


def holds(path, data):
    with zipfile.ZipFile(path) as archive:
        return any(data[0].numpy().tobytes() in archive.read(name) for name in archive.namelist())


def test_no_program_holds_a_batch(tmp_path, capsys):
    model, batch, path = nn.Sequential(nn.Linear(8, 8), nn.ReLU()), torch.randn(4, 8), tmp_path / "model.pt2"
    exported = torch.export.export(model, (batch,))
    torch.export.save(exported, path)
    assert holds(path, batch)

    assert trtparity.save(exported, (batch,), path).ok
    assert not holds(path, batch)
    for program in (ptq.complete_groups(exported), *(ptq.quantize(x, [batch]) for x in (exported, model))):
        torch.export.save(program, path)
        assert not holds(path, batch)

    assert main(["check", str(path), "--json"]) == 0
    assert any("pass --inputs" in note for note in json.loads(capsys.readouterr().out)["notes"])
