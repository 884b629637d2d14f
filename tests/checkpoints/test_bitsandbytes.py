"""bitsandbytes' 4-bit layers, held to the library's own results."""

import pytest
import torch
from torch import nn

bnb = pytest.importorskip("bitsandbytes")

import trtparity  # noqa: E402
from benchmarks.checkpoint_writers import Logits, language_model, nf4, tokens  # noqa: E402
from trtparity.testing import assert_parity  # noqa: E402


def layer(inputs=128, outputs=64, dtype=torch.float16, **options):
    """In training mode, where no CPU takes its own kernel, which rounds the scales and inputs to bf16."""
    return nn.Sequential(bnb.nn.Linear4bit(inputs, outputs, **options)).to(dtype).to("cpu")


def test_a_checkpoint_is_one_engine_with_narrow_weights():
    source, x = language_model(128), tokens(4)
    model = Logits(nf4(source, nested=True))
    prepared = trtparity.prepare(model)
    with torch.no_grad():
        assert torch.equal(prepared(x), model.train()(x))
    report = assert_parity(prepared, (x,))
    weights = sum(each.numel() for name, each in source.named_parameters() if name.endswith("proj.weight"))
    assert (report.engines, report.constants["INT4"]) == (1, weights)
    assert report.constants["FLOAT"] < weights / 32
    assert "expanded to floats" in report.warnings[0]


def test_by_default_it_moves_what_the_float_layer_moves():
    x, floats = torch.randn(8, 256).half(), nn.Linear(256, 256).half()
    report = assert_parity(trtparity.prepare(layer(256, 256, quant_type="nf4")), (x,), prefer="auto")
    assert report.bytes_moved <= 1.02 * assert_parity(floats, (x,)).bytes_moved


CASES = {
    "nf4": {"quant_type": "nf4"},
    "fp4": {"quant_type": "fp4", "compress_statistics": False},
    "fp32_compute": {"quant_type": "nf4", "compute_dtype": torch.float32},
    "stored_as_bf16": {"quant_type": "nf4", "quant_storage": torch.bfloat16},
    "short_last_block": {"quant_type": "nf4", "inputs": 38, "outputs": 5},
}


@pytest.mark.parametrize("options", CASES.values(), ids=list(CASES))
def test_each_kind_of_layer(options):
    model = layer(**options)
    x = torch.randn(3, model[0].in_features).half()
    prepared = trtparity.prepare(model)
    assert isinstance(model[0].weight, bnb.nn.Params4bit)
    assert torch.equal(prepared(x), model(x))
    assert assert_parity(prepared, (x,)).constants["INT4"] >= prepared[0].weight.numel()


def test_a_weight_that_a_cpu_has_repacked():
    model = layer(dtype=torch.bfloat16, quant_type="nf4")
    weight, wanted = model[0].weight, trtparity.prepare(model)[0].weight
    weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    torch.testing.assert_close(trtparity.prepare(model)[0].weight, wanted)
    assert weight.quant_state.packing_format_for_cpu


def test_a_layer_that_is_not_quantized_yet():
    with pytest.raises(ValueError, match=r"cannot prepare 0: .*\.to\(device\)"):
        trtparity.prepare(nn.Sequential(bnb.nn.Linear4bit(64, 64)))
