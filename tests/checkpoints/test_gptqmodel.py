"""GPTQ and AWQ checkpoints as transformers loads them. `make` does not install GPTQModel and optimum."""

import json

import pytest
import torch

pytest.importorskip("gptqmodel")

from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import trtparity
from benchmarks.checkpoint_writers import Logits, language_model, packed, tokens
from trtparity.testing import assert_parity


def saved(model, method, folder, **options):
    unused = ("shifts", "g_idx") if method == "awq" else ("shifts",)
    state = {
        name: each.contiguous() for name, each in model.state_dict().items() if not name.endswith(unused)
    }
    save_file(state, folder / "model.safetensors")
    config = {"quant_method": method, "bits": 4, "group_size": 128, **options}
    (folder / "config.json").write_text(json.dumps({**model.config.to_dict(), "quantization_config": config}))
    return folder


CASES = {
    "gptq": ("gptq", {"sym": False, "desc_act": False, "backend": "gptq_torch"}),
    "gptq_ordered": ("gptq", {"sym": False, "desc_act": True, "backend": "gptq_torch_aten"}),
    "awq": ("awq", {"zero_point": True, "version": "gemm", "backend": "torch_fused_awq"}),
}


@pytest.mark.parametrize(("method", "options"), CASES.values(), ids=list(CASES))
def test_a_checkpoint_reaches_the_int4_kernel(method, options, tmp_path):
    source = language_model(256, dtype=torch.float16)
    source, x = packed(source, method, activation_order=options.get("desc_act", False)), tokens(4)
    folder = saved(source, method, tmp_path, **options)
    model = Logits(AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=torch.float16))
    prepared = trtparity.prepare(model)
    with torch.no_grad():
        torch.testing.assert_close(prepared(x), model(x), atol=4e-3, rtol=0)  # its kernel rounds otherwise
        assert torch.equal(trtparity.prepare(model)(x), prepared(x))
        torch.testing.assert_close(prepared(x), Logits(source)(x), atol=2e-3, rtol=0)
    report = assert_parity(prepared, (x,))
    assert (report.engines, report.warnings) == (1, [])
    assert [each.reads for each in report.layers if each.module.endswith("_proj")] == [
        ["float16", "int4"]
    ] * 7
