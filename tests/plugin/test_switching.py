import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import torch

import trtparity
from tests.plugin.host_state import changes_since, passes, snapshot
from tests.plugin.models import BEYOND_FLOAT32, MODELS, Positions, assert_equal
from tests.support import build
from trtparity import plugin
from trtparity._host import host_api, releases
from trtparity._host.loading import HostError, upstream
from trtparity.plugin import CheckError

aten = torch.ops.aten


def test_disable_restores_torch_tensorrt(untouched):
    trtparity.enable()
    assert {"converters", "passes"} < set(changes_since(untouched))
    trtparity.disable()
    assert changes_since(untouched) == []


def test_enable_and_disable_are_idempotent(untouched):
    trtparity.disable()
    trtparity.enable()
    once = snapshot()
    trtparity.enable()
    assert changes_since(once) == []
    trtparity.disable()
    trtparity.disable()
    assert changes_since(untouched) == []


def test_other_options_replace_the_installed_ones(untouched):
    trtparity.enable()
    count = len(passes())
    trtparity.enable(exact_rounding=True)
    assert plugin.current_options().exact_rounding
    assert len(passes()) == count
    trtparity.disable()
    assert changes_since(untouched) == []


def test_blocks_nest(untouched):
    with trtparity.enabled(exact_rounding=True):
        with trtparity.enabled():
            assert not plugin.current_options().exact_rounding
        assert plugin.current_options().exact_rounding
        with trtparity.enabled(exact_rounding=True):
            trtparity.disable()
        assert plugin.current_options().exact_rounding
    assert changes_since(untouched) == []


def test_a_block_leaves_an_enabled_plugin_on(untouched):
    trtparity.enable()
    with trtparity.enabled():
        pass
    assert "converters" in changes_since(untouched)


@contextmanager
def in_another_thread(block):
    """Enters the block there, and yields a function that leaves it."""
    with ThreadPoolExecutor(1) as thread, ExitStack() as stack:
        thread.submit(stack.enter_context, block).result()
        yield lambda: thread.submit(stack.close).result()


def test_blocks_in_two_threads_keep_it_on_until_the_last_ends(untouched):
    with ExitStack() as first:
        first.enter_context(trtparity.enabled())
        with in_another_thread(trtparity.enabled()) as leave:
            first.close()
            trtparity.disable()
            assert "converters" in changes_since(untouched)
            leave()
            assert changes_since(untouched) == []


def test_other_options_than_another_threads_are_refused(untouched):
    with in_another_thread(trtparity.enabled(prefer="speed")) as leave:
        with pytest.raises(RuntimeError, match="another thread"), trtparity.enabled():
            pass
        with pytest.raises(RuntimeError, match="another thread"):
            trtparity.enable()
        trtparity.enable(prefer="speed")
        leave()
    assert plugin.current_options().prefer == "speed"


def test_a_newer_release_gets_one_warning(torch_tensorrt, untouched, monkeypatch, caplog):
    trtparity.enable()
    assert "newer" not in caplog.text
    trtparity.disable()
    monkeypatch.setattr(plugin, "NEWEST", (2, 7))
    plugin._warn_of_a_newer_release.cache_clear()
    for _ in range(2):
        with trtparity.enabled():
            pass
    assert caplog.text.count(f"Torch-TensorRT {torch_tensorrt.__version__} is newer") == 1


def test_enable_changes_nothing_about_devices_or_engines(untouched):
    trtparity.enable()
    touched = [
        name for name in changes_since(untouched) if re.search(r"torch\.cuda|device|convert_module", name)
    ]
    assert touched == []


@pytest.mark.parametrize(
    ("stage", "error"), [("check", CheckError), ("converter", RuntimeError), ("pass", ZeroDivisionError)]
)
def test_an_exception_in_the_middle_of_a_compile(stage, error, untouched):
    def failing_in(name, result):
        def step(*args):
            if name == stage:
                raise ZeroDivisionError("on purpose")
            return result(*args)

        return step

    convert = failing_in("converter", lambda *_: None)
    trtparity.converter(aten.cumsum.default, check=failing_in("check", lambda *_: None))(convert)
    try:
        with (
            host_api.lowering_with(failing_in("pass", lambda gm, _: gm)),
            pytest.raises(error, match="purpose"),
        ):
            build(Positions(), (BEYOND_FLOAT32,))
    finally:
        trtparity.unregister(convert)
    assert changes_since(untouched) == []
    module, _ = build(Positions(), (BEYOND_FLOAT32,))
    assert_equal(module(BEYOND_FLOAT32), Positions()(BEYOND_FLOAT32))


@pytest.mark.parametrize("op", [aten.cumsum.default, torch.ops.trtparity.quantize.default], ids=str)
@pytest.mark.parametrize("priority", ["HIGH", "STANDARD"])
def test_a_converter_that_others_register_meanwhile_stays(op, priority, untouched):
    registry = host_api.stock_converters()
    stock = list(registry.get(op, []))
    module = upstream("dynamo.conversion._ConverterRegistry")

    def foreign(ctx, target, args, kwargs, name):
        raise NotImplementedError

    with trtparity.enabled():
        module.dynamo_tensorrt_converter(op, priority=module.ConverterPriority[priority])(foreign)
    entry = registry[op].pop(0 if priority == "HIGH" else -1)
    assert entry.converter_implementation is foreign
    assert registry[op] == stock
    if not stock:
        del registry[op]
    assert changes_since(untouched) == []


def test_a_pass_that_others_add_meanwhile_stays(untouched):
    def foreign(gm, settings):
        return gm

    with trtparity.enabled():
        passes().insert(0, foreign)
    assert passes().pop(0) is foreign
    assert changes_since(untouched) == []


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("dynamo.conversion._ConverterRegistry", "ConverterSupport"),
        ("dynamo.conversion._ConversionContext:ConversionContext", "record_weight"),
        ("dynamo.lowering.passes.constant_folding", "_TorchTensorRTConstantFolder"),
        ("dynamo._engine_cache:BaseEngineCache", "get_hash"),
        ("dynamo._refit", "_refit_single_trt_engine_with_gm"),
        ("dynamo.conversion._TRTInterpreter:TRTInterpreter", "_populate_trt_builder_config"),
    ],
)
def test_a_missing_name_fails_at_once_and_installs_nothing(owner, name, torch_tensorrt, monkeypatch):
    if name == "_populate_trt_builder_config" and not releases.is_before(2, 13):
        pytest.skip("only releases with weakly typed networks need this patch")
    monkeypatch.delattr(upstream(owner), name)
    before = snapshot()
    with pytest.raises(HostError, match=f"{re.escape(torch_tensorrt.__version__)} has no .*{name}"):
        trtparity.enable()
    assert plugin.current_options() is None
    assert changes_since(before) == []


def test_a_missing_pass_fails_at_once_and_installs_nothing(torch_tensorrt, monkeypatch):
    manager = upstream("dynamo.lowering.passes._aten_lowering_pass:ATEN_POST_LOWERING_PASSES")
    monkeypatch.setattr(manager, "passes", [each for each in passes() if each.__name__ != "constant_fold"])
    before = snapshot()
    with pytest.raises(HostError, match=f"{re.escape(torch_tensorrt.__version__)} has no .*constant_fold"):
        trtparity.enable()
    assert changes_since(before) == []


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("is_on", [False, True])
def test_check_leaves_torch_tensorrt_and_cuda_as_they_were(is_on, stock, untouched):
    if is_on:
        trtparity.enable(exact_rounding=True)
    options, (model, x) = plugin.current_options(), MODELS["cumsum"]()
    assert trtparity.check(model, (x,), stock=stock, min_block_size=1).engines == 1
    assert plugin.current_options() == options
    trtparity.disable()
    assert changes_since(untouched) == []
