"""GPTQ and AWQ checkpoints that GPTQModel packed, as transformers loads them."""

import json

import pytest
import torch
from torch import nn

pytest.importorskip("gptqmodel")
pytest.importorskip("optimum.gptq")

import transformers
from gptqmodel.nn_modules.qlinear import torch_cpu_avx512, torch_cpu_avx512_awq
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file

import trtparity
from benchmarks.checkpoint_writers import Logits, language_model, tokens
from tests.kernels.layers import assert_reads
from tests.support import build


def packed(linear, kind, *, bits=4, group_size=64, desc_act=False, sym=False):
    """Rounds to the nearest code, and leaves the packing to the library."""
    inputs, top = linear.in_features, 2**bits - 1
    size = inputs if group_size < 0 else group_size
    order = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        if desc_act
        else torch.arange(inputs)
    )
    groups = linear.weight.detach().float()[:, order].unflatten(1, (-1, size))
    high = groups.abs().amax(2) if sym else groups.amax(2)
    scales = ((high - (-high if sym else groups.amin(2))) / (top - 2)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-groups.amin(2) / scales).round() + 1
    options = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    layer = kind(
        in_features=inputs, out_features=linear.out_features, bias=linear.bias is not None, **options
    )
    getattr(layer, "pack_original", layer.pack)(linear, scales, zeros, (order.argsort() // size).int())
    return layer


def loaded(folder, method, **options):
    model = language_model(128, dtype=torch.float16)
    for name, linear in [each for each in model.model.layers.named_modules() if type(each[1]) is nn.Linear]:
        layer = packed(linear, TorchLinear if method == "gptq" else AwqTorchLinear, **options)
        if method == "gptq":
            convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=4))
        model.model.layers.set_submodule(name, layer)
    save_file(
        {name: each.contiguous() for name, each in model.state_dict().items()}, folder / "model.safetensors"
    )
    settings = {"quant_method": method, "bits": 4, "group_size": 64, "sym": False, **options}
    (folder / "config.json").write_text(
        json.dumps({**model.config.to_dict(), "quantization_config": settings})
    )
    return Logits(
        transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", dtype=torch.float16)
    )


@pytest.mark.parametrize(
    ("method", "options"), [("gptq", {"desc_act": True}), ("awq", {})], ids=["gptq", "awq"]
)
@pytest.mark.parametrize("kernel", ["aten", pytest.param("this CPU's", marks=pytest.mark.weekly)])
@torch.no_grad()
def test_a_checkpoint_reaches_the_int4_kernel(tmp_path, monkeypatch, method, options, kernel):
    if kernel == "aten":  # on a CPU with AVX-512, the library spends minutes compiling its own
        for module in (torch_cpu_avx512, torch_cpu_avx512_awq):
            monkeypatch.setattr(module, "has_avx512_bf16", lambda: False)
    model, ids = loaded(tmp_path, method, **options), tokens(5)
    assert type(model.model.model.layers[0].mlp.up_proj).__module__.startswith("gptqmodel.")
    prepared = trtparity.prepare(model)
    wanted = model(ids)  # this call repacks the weights for the CPU's kernel
    torch.testing.assert_close(prepared(ids), wanted, rtol=0, atol=2e-3)
    torch.testing.assert_close(trtparity.prepare(model).state_dict(), prepared.state_dict(), rtol=0, atol=0)
    module, partition = build(prepared, (ids,))
    torch.testing.assert_close(module(ids), wanted, rtol=0, atol=2e-3)
    readers = [each for each in partition.plan.kernels if any(x.type == "int4" for x in each.tensors)]
    assert all(each.multiplies for each in readers)
    narrow = sum(each.in_features * each.out_features for each in model.modules() if hasattr(each, "qweight"))
    assert (
        sum(torch.Size(x.shape).numel() for each in readers for x in each.tensors if x.type == "int4")
        == narrow
    )


LAYERS = {
    "2 bits": (TorchLinear, {"bits": 2}),
    "3 bits": (TorchLinear, {"bits": 3, "desc_act": True}),
    "8 bits": (TorchLinear, {"bits": 8, "group_size": 32}),
    "one group": (TorchLinear, {"group_size": -1, "sym": True}),
    "awq": (AwqTorchLinear, {"group_size": 32}),
}


@pytest.mark.parametrize(("kind", "options"), LAYERS.values(), ids=list(LAYERS))
def test_a_layer_has_the_librarys_very_weight(kind, options):
    layer, x = packed(nn.Linear(128, 64, bias=False).half(), kind, **options).eval(), torch.eye(128).half()
    layer.post_init()
    with torch.compiler.set_stance("force_eager"):  # the library compiles its unpacking
        assert torch.equal(trtparity.prepare(layer)(x), layer(x))


def test_a_symmetric_layer_passes_check_on_the_int4_kernel():
    layer = packed(nn.Linear(128, 64).half(), TorchLinear, sym=True)
    assert_reads(trtparity.prepare(layer), torch.randn(3, 128).half(), "int4")


def test_a_layer_that_rotates_its_input_is_refused():
    layer = packed(nn.Linear(128, 64).half(), TorchLinear)
    layer.online_full_had = True
    with pytest.raises(ValueError, match="cannot prepare 0: this TorchLinear has an adapter or rotates"):
        trtparity.prepare(nn.Sequential(layer))
