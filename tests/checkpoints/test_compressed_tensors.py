"""compressed-tensors checkpoints, written by the library and held to its own results."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim

pytest.importorskip("compressed_tensors")

from compressed_tensors import compressors
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationArgs as Args
from compressed_tensors.quantization import QuantizationScheme, disable_quantization
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

import trtparity
from benchmarks.checkpoint_writers import Logits, calibrate, compressed_tensors, language_model, tokens
from tests.weights.models import varied
from trtparity.testing import assert_parity

BF16 = torch.bfloat16
READS = {
    "W4A16": ["bfloat16", "int4"],
    "W4A16_ASYM": ["bfloat16", "int4"],
    "W8A8": ["int8", "int8"],
    "FP8": ["fp8", "fp8"],
    "FP8_DYNAMIC": ["fp8", "fp8"],
    "NVFP4": ["fp4", "fp4"],
}


def scheme(targets=("Linear",), **parts):
    return QuantizationScheme(targets=list(targets), **parts)


def compressed(scheme, x, layer=None):
    model = nn.Sequential(layer or nn.Linear(x.shape[-1], 160, dtype=x.dtype)).eval()
    calibrate(model, x, scheme)
    ModelCompressor.from_pretrained_model(model).compress_model(model)
    return model


def state(model):
    return {
        name: (each.data_ptr(), each.dtype, each.float().sum()) for name, each in model.state_dict().items()
    }


@pytest.mark.sweep
@pytest.mark.parametrize("name", READS)
def test_a_checkpoint_is_one_engine_on_narrow_kernels(name):
    model, x = Logits(compressed_tensors(language_model(128), name)), tokens(4)
    prepared = trtparity.prepare(model)
    assert torch.equal(prepared(x), model(x))
    report = assert_parity(prepared, (x,))
    assert (report.engines, report.warnings) == (1, [])
    # The plan names no layer for a kernel that the builder joined with its neighbour.
    reads = [layer.reads for layer in report.layers if layer.module.endswith("_proj") and layer.reads]
    assert len(reads) >= 5
    assert all(each == READS[name] for each in reads)


CHANNELS = Args(strategy="channel")
OTHERS = {
    "static_int8": scheme(weights=CHANNELS, input_activations=Args()),
    "static_affine": scheme(weights=CHANNELS, input_activations=Args(symmetric=False)),
    "dynamic_affine": scheme(
        weights=CHANNELS, input_activations=Args(strategy="token", dynamic=True, symmetric=False)
    ),
    "dynamic_affine_tensor": scheme(weights=CHANNELS, input_activations=Args(dynamic=True, symmetric=False)),
    "affine_int8_weights": scheme(weights=Args(group_size=32, symmetric=False)),
    "int4_channels": scheme(weights=Args(num_bits=4, strategy="channel")),
    "outputs": scheme(weights=CHANNELS, input_activations=Args(), output_activations=Args()),
}
AFFINE_PRESETS = [
    name for name, parts in PRESET_SCHEMES.items() if parts and parts["weights"].type != "codebook"
]


@pytest.mark.parametrize("name", [*AFFINE_PRESETS, *OTHERS])
def test_every_scheme_gives_the_librarys_values(name):
    """Straight after loading, after the first call has expanded the weights, and on any rank."""
    x = varied(2, 3, 256, dtype=BF16)
    x[0, 0] = 0
    model = compressed(OTHERS.get(name, name), x)
    fresh, wanted, used = trtparity.prepare(model), model(x), trtparity.prepare(model)
    assert torch.equal(fresh(x), wanted)
    assert torch.equal(used(x), wanted)
    for other in (x[1] * 3, x[None] / 64):
        assert torch.equal(fresh(other), model(other))
    assert sum(each.nbytes for each in used.state_dict().values()) < 0.6 * model[0].weight.nbytes


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "element"),
    [
        *[("W4A8", "INT4"), ("W3A16", "INT4"), ("W8A16", "INT8"), ("FP8_BLOCK", "FP8"), ("MXFP4", "FP4")],
        *[("NVFP4A16", "FP4"), ("NVFP4", "FP4"), ("static_affine", "INT8"), ("dynamic_affine", "INT8")],
    ],
)
def test_other_schemes_convert_at_any_length(name, element):
    x = varied(2, 3, 256, dtype=BF16)
    prepared = trtparity.prepare(compressed(OTHERS.get(name, name), x))
    report = assert_parity(prepared, (x,), dynamic_shapes=({1: Dim("length", max=8)},))
    assert (report.engines, report.constants[element]) == (1, 160 * 256)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["W4A16_ASYM", "W8A8", "FP8"])
@pytest.mark.parametrize("is_on", [True, False], ids=["on", "off"])
def test_a_model_that_was_calibrated_and_never_compressed(name, dtype, is_on):
    model, x = nn.Sequential(nn.Linear(128, 8, dtype=dtype)), varied(2, 3, 128, dtype=dtype)
    calibrate(model, x, name)
    if not is_on:
        model.apply(disable_quantization)
    assert torch.equal(trtparity.prepare(model)(x), model(x))


@pytest.mark.parametrize(
    "name", ["W4A16_ASYM", "FP8", "FP8_BLOCK", "NVFP4A16", "MXFP4", "affine_int8_weights"]
)
@pytest.mark.parametrize("outputs", [384, 328])
def test_a_large_weight(name, outputs):
    x = varied(1, 2, 1024, dtype=BF16)
    model = compressed(OTHERS.get(name, name), x, nn.Linear(1024, outputs, dtype=BF16))
    assert torch.equal(trtparity.prepare(model)(x), model(x))


@pytest.mark.parametrize("name", ["W4A16", "W4A16_ASYM", "int4_channels"])
def test_packed_int4_is_never_expanded_whole(name, monkeypatch):
    x, heights, decompress = varied(3, 256, dtype=BF16), [], compressors.decompress_module
    model = compressed(OTHERS.get(name, name), x, nn.Linear(256, 21, dtype=BF16))

    def noting(module):
        heights.append(len(module.weight_packed))
        decompress(module)

    monkeypatch.setattr(compressors, "decompress_module", noting)
    prepared = trtparity.prepare(model)
    assert heights == [8]
    assert torch.equal(prepared(x), model(x))


def test_an_embedding_keeps_its_own_forward():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) * 3

    ids, weights = torch.tensor([[1, 5, 0]]), scheme(["Embedding"], weights=Args(num_bits=4, group_size=32))
    model = compressed(weights, ids, Scaled(16, 64, dtype=BF16))
    prepared = trtparity.prepare(model)
    assert torch.equal(prepared(ids), model(ids))
    assert assert_parity(prepared, (ids,)).constants["INT4"] == 16 * 64


def test_a_quantized_key_value_cache():
    model = compressed_tensors(language_model(128), "FP8", kv_cache_scheme=Args(type="float"))
    model, x = Logits(model), tokens(4)
    prepared = trtparity.prepare(model)
    assert torch.equal(prepared(x), model(x))
    assert assert_parity(prepared, (x,)).engines == 1


@pytest.mark.parametrize("is_used", [False, True], ids=["fresh", "used"])
def test_the_callers_model_stays_as_it_was(is_used):
    x = varied(2, 3, 128, dtype=BF16)
    model = compressed("W4A16_ASYM", x)
    wanted = (model if is_used else copy.deepcopy(model))(x)
    before, status = state(model), model[0].quantization_status
    prepared = trtparity.prepare(model)
    assert torch.equal(trtparity.prepare(prepared)(x), wanted)
    for each in prepared.state_dict().values():
        each.zero_()
    assert (state(model), model[0].quantization_status) == (before, status)
    assert torch.equal(model(x), wanted)


def test_the_program_can_be_saved():
    x, file = varied(2, 3, 128, dtype=BF16), io.BytesIO()
    model = compressed("NVFP4", x)
    torch.export.save(torch.export.export(trtparity.prepare(model), (x,)), file)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(x), model(x))


def test_check_asks_for_prepare():
    x = varied(2, 3, 128, dtype=BF16)
    model = compressed("W4A16", x)
    before = state(model)
    assert "trtparity.prepare(model)" in trtparity.check(model, (x,)).failures[0].message
    assert state(model) == before


def test_a_weight_that_has_left_its_grid_is_named():
    x = varied(2, 3, 128, dtype=BF16)
    model = compressed("W4A16", x)
    model(x)
    model[0].weight.data[3, 5] += 0.003
    with pytest.raises(ValueError, match=r"cannot prepare 0: .*straight after from_pretrained"):
        trtparity.prepare(model)
