"""A quantized layer without a preparer gets a message that names its library and the way out."""

import sys

import pytest
import torch
from torch import nn

import trtparity
from trtparity import preparing

X = torch.randn(2, 64)


def with_quanto():
    quanto = pytest.importorskip("optimum.quanto")
    model = nn.Sequential(nn.Linear(64, 64))
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    return model


def with_bitsandbytes():
    bnb = pytest.importorskip("bitsandbytes")
    return nn.Sequential(bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False, threshold=6.0)).to("cpu").eval()


LIBRARIES = {"quanto": with_quanto, "bitsandbytes": with_bitsandbytes}


@pytest.mark.parametrize("library", LIBRARIES)
def test_prepare_names_the_library(library):
    with pytest.raises(ValueError, match=rf"cannot prepare 0: \w+ .* from {library} .*compressed-tensors"):
        trtparity.prepare(LIBRARIES[library]())


@pytest.mark.parametrize("library", LIBRARIES)
def test_check_names_the_library(library):
    message = trtparity.check(LIBRARIES[library](), (X,)).failures[0].message
    assert f"from {library} that trtparity does not know. Use a compressed-tensors" in message


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes, self.scale = nn.Buffer(torch.ones(8, 64, dtype=torch.int8)), nn.Buffer(torch.ones(8, 1))

    def forward(self, x):
        return x @ (self.codes * self.scale).T if x.sum() else x


def test_any_other_library_is_named_once_export_has_failed(monkeypatch):
    monkeypatch.setattr(Homemade, "__module__", "somelib.layers")
    message = trtparity.check(trtparity.prepare(Homemade()), (X,)).failures[0].message
    assert message.startswith("Homemade is a quantized layer from somelib")


def test_a_new_library_takes_one_file(tmp_path, monkeypatch):
    (tmp_path / "somelib.py").write_text(
        "import torch\n"
        "def applies_to(module): return type(module).__name__ == 'Homemade'\n"
        "def prepared(module): return torch.nn.Identity()\n"
    )
    monkeypatch.setattr(preparing, "__path__", [*preparing.__path__, str(tmp_path)])
    monkeypatch.setattr(preparing, "_all_preparers", preparing._all_preparers.__wrapped__)
    assert isinstance(trtparity.prepare(nn.Sequential(Homemade()))[0], nn.Identity)
    del sys.modules["trtparity.preparing.somelib"]
