"""Each built-in repair mends a real fault, and leaves alone what Torch-TensorRT gets right."""

import pytest
import torch

import trtparity
from tests.call.plain import assert_same, compiled
from tests.conformance.witnesses import BYTES, HALVES, ODD, PIXELS, SQUARE, WITNESSES
from tests.support import Function, export
from trtparity import plugin, registry
from trtparity._host import releases
from trtparity._host.call import bindings
from trtparity._host.engines import compiling
from trtparity.testing import assert_parity, without_gpu

RANDOM = "refuse_random_numbers"
each_witness = pytest.mark.parametrize("name", [name for name in WITNESSES if name != RANDOM])
before_2_15 = pytest.mark.skipif(not releases.is_before(2, 15), reason="2.15 mends some of these")


def is_fixed(witness):
    return witness.fixed_in is not None and not releases.is_before(*witness.fixed_in)


def is_measured(witness):
    """Whether it is known what this release does with it."""
    return witness.fixed_in is not None or (releases.is_before(2, 15) and not releases.is_before(2, 14))


def repairs_in(report):
    return " ".join(node.reason for node in report.nodes if "repaired" in node.reason)


def test_every_built_in_repair_has_a_witness():
    plugin.load_extensions()
    repairs = {each.function for each in registry.rules_at(registry.Stage.REPAIR)}
    assert sorted(each.__name__ for each in repairs) == sorted(WITNESSES)


@pytest.mark.weekly
@each_witness
def test_stock_fails(name):
    if not is_measured(witness := WITNESSES[name]):
        pytest.skip("the fault was measured on Torch-TensorRT 2.14")
    options = {"dynamic_shapes": witness.dynamic_shapes, "stock": True, "min_block_size": 1}
    report = trtparity.check(witness.model, (witness.input,), **options)
    assert not any("torch.export raised" in failure.message for failure in report.failures)
    if witness.falls_back:
        assert any(node.outcome == "refused" for node in report.nodes)
    else:
        assert bool(report.failures or report.differences) != is_fixed(witness)


@each_witness
def test_the_repair_mends_it(name):
    witness = WITNESSES[name]
    options = {"dynamic_shapes": witness.dynamic_shapes, "allow_fallback": bool(witness.refusal)}
    report = assert_parity(witness.model, (witness.input,), **options)
    if witness.refusal:
        (refused,) = (node for node in report.nodes if node.outcome == "refused")
        assert witness.refusal in refused.reason
    elif is_measured(witness):  # another release may decompose the op, so that another repair mends it
        assert (name in repairs_in(report)) != is_fixed(witness)


def test_the_printed_report_names_the_repair():
    assert "repaired by promote_operands" in str(assert_parity(lambda x: x / 3, (ODD,)))


def draws_anew():
    """`check` takes no random model, so this witness has tests of its own."""
    model, x = WITNESSES[RANDOM][:2]
    with without_gpu():
        module = compiling.compile_program(
            export(model, (x,)), [x], {"min_block_size": 1, "truncate_double": True}
        )
    return not torch.equal(module(x), module(x))


def test_random_numbers_are_drawn_on_each_call():
    with trtparity.enabled():
        assert draws_anew()


@pytest.mark.weekly
@before_2_15
def test_stock_draws_random_numbers_once():
    assert not draws_anew()


RIGHT_ON_STOCK = {
    "floats": (lambda x: torch.where(x > 1, x * 0.125, x / 3).tanh().sum(0, keepdim=True), HALVES.half()),
    "int64": (lambda x: (x + 1, x > 2, (x > 1).sum(), x.amax()), ODD),
    "int32": (lambda x: torch.where(x > 1, x, x + 1), ODD.int()),
    "int8": (lambda x: (x + x, x.relu(), torch.cat([x, x]), x[1:], x.amax()), BYTES),
    "uint8": (lambda x: x.float() / 255, PIXELS),
    "float64_inside": (lambda x: x.sum(0, dtype=torch.float64).float(), HALVES),
}


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases get less right")
@pytest.mark.parametrize(("model", "x"), RIGHT_ON_STOCK.values(), ids=list(RIGHT_ON_STOCK))
def test_nothing_changes_where_stock_is_right(model, x, monkeypatch):
    if x.dtype == torch.uint8 and not torch.cuda.is_available():  # only the Python runtime binds it
        monkeypatch.setattr(bindings, "_has_cpp_runtime", lambda settings: False)
    stock, ours = (assert_parity(model, (x,), stock=each) for each in (True, False))
    assert ours.nodes == stock.nodes


def test_casts_of_mixed_operands_add_no_kernel():
    def model(x, int32, int8, uint8):
        products = [each * HALVES for each in (x, x > 1, int8, uint8)]
        return *products, x > 2.0, (x > 1) * 0.5, int32.sin(), int32 / int32, uint8.logical_not()

    inputs = ODD, ODD.int(), BYTES, PIXELS[0]
    ours = assert_parity(model, inputs)
    if not releases.is_before(2, 14):  # older releases get these wrong
        stock = trtparity.check(
            model, inputs, stock=True, min_block_size=1
        )  # whose uint8 input cannot be bound
        assert len(ours.kernels) == len(stock.kernels)


def test_narrow_integers_are_compared_in_eagers_type():
    beyond = torch.tensor(300)

    def model(uint8, int8, x):
        return uint8 > beyond, int8 > beyond, uint8 > x.sum(), uint8 > 300, uint8 < int8, uint8 == (x > 1)

    inputs = PIXELS[0], BYTES, ODD * 40
    module = compiled(Function(model), inputs, require_full_compilation=True)
    assert_same(module(*inputs), model(*inputs))


def test_float64_converts_when_it_is_truncated():
    report = assert_parity(lambda x: x * 2 + 1, (HALVES.double(),), truncate_double=True, allow_fallback=True)
    assert {node.outcome for node in report.nodes} == {"stock"}


LACKING = {
    "float64_input": (lambda x: (x * 2).float().sin(), HALVES.double(), "truncate_double"),
    "float64_between": (lambda x: x.sin().softmax(0, dtype=torch.float64), HALVES, "truncate_double"),
    "float64_result": (lambda x: (x + 1).mean(dtype=torch.float64), ODD, "truncate_double"),
    "uint8_arithmetic": (lambda x: (x + 100).float().sin(), PIXELS, "uint8; use int32"),
    "uint8_view": (lambda x: (x.t(), x.float()), PIXELS, "uint8; use int32"),
    "int16_input": (lambda x: x * 0.5, ODD.short(), "int16; use int32"),
}


@pytest.mark.parametrize(("model", "x", "reason"), LACKING.values(), ids=list(LACKING))
def test_a_type_that_tensorrt_lacks_stays_in_pytorch(model, x, reason):
    report = assert_parity(model, (x,), allow_fallback=True)
    assert any(reason in node.reason for node in report.nodes if node.outcome == "refused")


@pytest.mark.weekly
@before_2_15
@pytest.mark.parametrize("name", LACKING)
def test_stock_fails_on_a_type_that_tensorrt_lacks(name):
    model, x, _ = LACKING[name]
    assert not trtparity.check(model, (x,), stock=True, min_block_size=1).ok


def test_repairs_keep_0d_results_and_dynamic_sizes():
    def model(x):
        return (
            x.sum() / 3,
            x / x.shape[0],
            x % x.shape[0],
            x[0, 0].where(x[1, 1] > 0, x[0, 1]),
        )

    assert_parity(
        model, (SQUARE,), dynamic_shapes=({0: torch.export.Dim("rows", min=2, max=5)},), allow_fallback=True
    )


@pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no such pass")
def test_a_node_that_a_pass_of_torch_tensorrt_added_is_repaired():
    """It lowers a write at a dynamic offset to a scatter, and gives that no fake value."""

    def model(x):
        return torch.slice_scatter(x, x[:2] + 1, 0, x.shape[0] - 2, x.shape[0]) / 3

    assert_parity(model, (torch.arange(4),), dynamic_shapes=({0: torch.export.Dim("n", min=3, max=6)},))
