"""The paths for standard TensorRT, as far as TensorRT-RTX can follow them.

It has no weakly typed networks, so the pins are read off its networks but never applied.
"""

import pytest
import torch

from tests.plugin.models import INT8, MODELS, Positions, QuantizedLinear, qd
from tests.support import Function, assert_identical, build
from trtparity._host.builder import weak_typing
from trtparity._host.builder.layers import is_ours, layer_type, layers_of
from trtparity.testing import assert_parity, assuming

OBEY = "OBEY_PRECISION_CONSTRAINTS"
OF_TENSORRT_10_3 = dict.fromkeys(
    ("cumulative", "fp4", "e8m0", "int8_blocks", "any_block_size", "mixed_scale_types"), False
)


def constraints(model, x, *enabled):
    """The network's layers by name, the pins by layer name, and the flags."""
    _, partition = build(model, (x,))
    pins, flags = weak_typing.constraints(partition.network, set(enabled))
    layers = [(each.name, layer_type(each), is_ours(each)) for each in layers_of(partition.network)]
    return layers, {pin.layer.name: (pin.precision, pin.outputs) for pin in pins}, flags


@pytest.mark.parametrize(
    ("native", "kinds"), [(True, {"CUMULATIVE"}), (False, {"ITERATOR", "RECURRENCE", "LOOP_OUTPUT"})]
)
def test_the_accumulator_is_pinned_to_fp32_under_fp16(native, kinds):
    with assuming(cumulative=native):
        layers, pins, flags = constraints(Positions(), torch.randn(3, 5).half(), "FP16")
    assert kinds <= {kind for _, kind, _ in layers}
    for name, kind, ours in layers:
        if ours and kind in kinds:
            assert pins[name] == ("FLOAT", {0: "FLOAT"})
    assert OBEY in flags
    assert all(ours for name, _, ours in layers if name in pins)


def test_a_flag_that_we_add_does_not_narrow_the_models_fp32_layers():
    model = Function(lambda x: x.cumsum(0, dtype=torch.float16).float().exp())
    layers, pins, flags = constraints(model, torch.randn(5))
    assert flags == {"FP16", OBEY}
    (exp,) = (name for name, kind, ours in layers if kind == "UNARY" and not ours)
    assert pins[exp] == ("FLOAT", {0: "FLOAT"})


def test_a_quantized_model_brings_its_own_int8_flag():
    layers, pins, flags = constraints(*MODELS["quantized"]())
    assert flags == {"INT8", OBEY}
    assert [pins[name] for name, kind, _ in layers if kind == "QUANTIZE"] == [(None, {0: "INT8"})]
    assert [pins[name] for name, kind, _ in layers if kind == "DEQUANTIZE"] == [("INT8", {})] * 2


def test_emulated_codes_bring_no_int8_flag_which_would_ask_for_a_calibrator():
    model = Function(
        lambda x: qd.dequantize_per_tensor(qd.quantize_per_tensor(x, 0.1, 3, *INT8), 0.1, 3, *INT8)
    )
    assert constraints(model, torch.randn(8))[2] == {OBEY}


def test_a_network_without_our_layers_is_left_alone():
    assert constraints(torch.nn.Linear(4, 4), torch.randn(2, 4), "FP16")[1:] == ({}, set())


@pytest.fixture
def weakly_typed(monkeypatch):
    """Takes the converters' paths for weak typing, which releases from 2.13 have no setting for."""
    monkeypatch.setattr(weak_typing, "applies", lambda settings: True)


@pytest.mark.usefixtures("weakly_typed")
def test_weak_typing_keeps_emulated_codes_out_of_int8():
    model, x = QuantizedLinear(zero_point=3), torch.randn(4, 32)
    plain = Function(
        lambda x: qd.dequantize_per_tensor(qd.quantize_per_tensor(x, 0.5, 3, *INT8), 0.5, 3, *INT8)
    )
    for each in (model, plain):
        layers = layers_of(assert_identical(each, (x,)).network)
        casts = {layer.get_output(0).dtype.name for layer in layers if layer_type(layer) == "CAST"}
        assert "INT8" not in casts


@pytest.mark.usefixtures("weakly_typed")
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.cumsum(0) + 1, torch.arange(4, dtype=torch.int8)),
        (lambda x: qd.quantize_per_tensor(x + 1, 0.5, 3, *INT8), torch.arange(4.0)),
    ],
    ids=["input", "output"],
)
def test_weak_typing_refuses_plain_int8_and_names_the_flag(function, x):
    report = assert_parity(function, (x,), allow_fallback=True)
    (reason,) = (node.reason for node in report.nodes if node.outcome == "refused")
    assert "use_explicit_typing=True" in reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_without_mixed_scale_types_q_and_dq_work_in_their_scales_type(dtype):
    def model(x):
        codes = qd.quantize_per_tensor(x, 2**-5, 0, *INT8)
        return qd.dequantize_per_tensor(codes, 2**-5, 0, *INT8, out_dtype=dtype)

    with assuming(**OF_TENSORRT_10_3):
        layers = layers_of(assert_identical(model, (torch.randn(64).to(dtype),)).network)
    (quantize,) = (each for each in layers if layer_type(each) == "QUANTIZE")
    (dequantize,) = (each for each in layers if layer_type(each) == "DEQUANTIZE")
    assert quantize.get_input(0).dtype == quantize.get_input(1).dtype
    assert dequantize.get_output(0).dtype == dequantize.get_input(1).dtype
