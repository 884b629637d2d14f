"""What a check leaves as it was, and what it prints."""

import io
import json
import logging
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import trtparity
from tests.check.faults import aten, check
from tests.plugin.host_state import changes_since, snapshot
from trtparity.checking.running.devices import without_tf32
from trtparity.testing import without_gpu


@dataclass
class Config:
    compressed: bool = True


class Packed(nn.Module):
    """Unpacks its weights in a hook that then removes itself, as a compressed-tensors model does."""

    def __init__(self):
        super().__init__()
        self.config, self.head = Config(), nn.Linear(256, 256)
        self.packed = nn.Parameter(torch.randint(9, (256, 256), dtype=torch.int8), requires_grad=False)
        self.hook = self.register_forward_pre_hook(Packed.unpack)

    def unpack(self, _):
        self.hook.remove()
        self.config.compressed = False
        self.weight, self.activation = self.packed.float(), nn.Tanh()
        del self.packed
        if not torch.compiler.is_exporting():
            self.head.weight.data.mul_(2)

    def forward(self, x):
        return self.activation(x @ self.weight / 99)


def test_a_model_that_rewrites_itself_stays_as_it_was():
    model = Packed()
    state = {name: each.clone() for name, each in model.state_dict().items()}
    assert check(model, torch.randn(2, 256))
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert (model.config.compressed, list(model._modules), len(model._forward_pre_hooks)) == (
        True,
        ["head"],
        1,
    )
    model(torch.randn(2, 256))
    assert not model._forward_pre_hooks


def test_a_lazy_module_stays_lazy():
    model = nn.LazyLinear(4)
    check(model, torch.randn(2, 3))
    assert (type(model), model.has_uninitialized_params()) == (nn.LazyLinear, True)


def test_checks_in_threads_leave_torch_tensorrt_as_it_was():
    assert check(torch.sin, torch.ones(2))
    before = snapshot()
    with ThreadPoolExecutor(3) as pool:
        reports = list(
            pool.map(
                lambda stock: check(lambda x: x.cumsum(0), torch.ones(3), stock=stock), (False, True, False)
            )
        )
    assert [report.nodes[0].outcome for report in reports] == ["native", "stock", "native"]
    assert changes_since(before) == []


def test_patches_may_end_in_any_order():
    with without_gpu():
        pass
    before, first, second = snapshot(), without_gpu(), without_gpu()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert changes_since(before) == []


@pytest.mark.parametrize("swallowed", [False, True])
def test_ctrl_c_leaves_torch_tensorrt_as_it_was(register, swallowed, request):
    def interrupted(ctx, target, args, kwargs, name):
        with suppress(KeyboardInterrupt) if swallowed else nullcontext():  # as the builder's logger does
            signal.raise_signal(signal.SIGINT)
        return args[0]

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    assert check(torch.sin, torch.ones(2))
    register(trtparity.converter(aten.tanh.default), interrupted)
    before, model = snapshot(), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    weight = model[0].weight
    with pytest.raises(KeyboardInterrupt):
        check(model, torch.ones(2))
    assert (changes_since(before), model[0].weight is weight) == ([], True)
    thread = threading.Thread(target=check, args=(torch.sin, torch.ones(2)))
    thread.start(), thread.join(120)
    assert not thread.is_alive()


def noisy(x):
    warnings.warn("a library's warning", stacklevel=1)
    logging.getLogger("torch_tensorrt.some_pass").warning("a library's message")
    return x.sin()


@pytest.mark.parametrize("verbose", [False, True])
def test_libraries_are_quiet_unless_asked(verbose, caplog, recwarn):
    check(noisy, torch.ones(2), verbose=verbose)
    shown = [str(each.message) for each in recwarn]
    assert ("a library's warning" in shown, "a library's message" in caplog.text) == (verbose, verbose)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_stage_shows_on_a_terminal_alone(is_terminal, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return is_terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    check(lambda x: x.sin(), torch.ones(2))
    shown = stream.getvalue()
    assert ("compiling" in shown and "comparing at (2,)" in shown) if is_terminal else shown == ""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_and_names_stay_text():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    report = check(lambda x: model(x).lgamma().sin(), torch.rand(2, 4))
    name = '\x1b[2J<script src="x">\u202e'
    report.nodes = [replace(each, module=name) for each in report.nodes]
    report.layers = [replace(each, module=name) for each in report.layers]
    page = Page(report.to_html())
    for shown in (str(report), page.text):
        assert r'\x1b[2J<script src="x">\u202e' in " ".join(shown.split())
        assert "\x1b" not in shown
    assert not {"script", "link", "img"} & page.tags
    assert not {"src", "href"} & page.attributes
    for expected in (
        "OK: matches",
        "PyTorch: 1 node",
        "engine, 2 nodes",
        "no converter",
        report.kernels[0].kind,
    ):
        assert expected in page.text
    assert report._repr_html_() == trtparity.Report.from_json(report.to_json()).to_html()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fields: fields.pop("differences"), "lacks differences"),
        (lambda fields: fields["nodes"][0].pop("op"), r"nodes\[0\] is damaged"),
        (lambda fields: fields.update(runs=3), "runs cannot be 3"),
        (lambda fields: fields.update(runner="gpu"), "runner cannot be"),
    ],
)
def test_damaged_json_names_its_fault(damage, message):
    fields = json.loads((Path(__file__).parent / "report_v1.json").read_text())
    damage(fields)
    with pytest.raises(ValueError, match=message):
        trtparity.Report.from_json(json.dumps(fields))


def test_writes_to_a_functions_own_tensors_and_arrays_are_undone():
    cache, calls = torch.zeros(4), np.zeros(1)

    def model(x):
        calls[0] += 1
        return x + cache.add_(1)

    trtparity.check(model, (torch.randn(4),), min_block_size=1)
    assert not cache.any()
    assert not calls.any()


@pytest.mark.parametrize("setting", [{"min_block_size": "a"}, {"torch_executed_ops": 3}], ids=str)
def test_a_setting_of_the_wrong_type_is_named(setting):
    with pytest.raises(TypeError, match=f"{next(iter(setting))} is .*; pass a"):
        trtparity.check(torch.sin, (torch.randn(4),), **setting)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this PyTorch has only allow_tf32")
@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cuda.matmul], ids=["all", "matmul"])
def test_tf32_is_turned_off_and_back_on_with_the_newer_flags_even_if_they_are_frozen(owner):
    flags = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    with torch.backends.__allow_nonbracketed_mutation():
        before, owner.fp32_precision = [each.fp32_precision for each in flags], "tf32"
        torch.backends.disable_global_flags()
        try:
            with without_tf32():
                assert [each.fp32_precision for each in flags] == ["ieee", "ieee"]
            assert [each.fp32_precision for each in flags] == ["tf32", "tf32"]
            assert torch.backends.flags_frozen()
        finally:
            with torch.backends.__allow_nonbracketed_mutation():
                owner.fp32_precision = "none"
    assert [each.fp32_precision for each in flags] == before
    assert torch.backends.cudnn.allow_tf32
