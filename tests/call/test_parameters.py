"""A compiled or loaded module takes its arguments as the model's signature does."""

import functools
import inspect
import io
import math
from collections import OrderedDict

import pytest
import torch
from torch.nn.functional import relu

import trtparity
from tests.call.plain import Stateful, assert_same, compiled
from trtparity._host.loading import host
from trtparity.testing import without_gpu

X, Y, Z = torch.arange(12.0).view(3, 4) - 5, torch.ones(3, 4), torch.full((3, 4), 2.0)


class Denoiser(torch.nn.Module):
    def forward(
        self, x, y, labels=None, z=None, device=None, extras=None, act=relu, *, most=math.inf, k=(2, 3), bias
    ):
        result = act(x - 2 * y).clamp(max=most) * k[1] + bias + torch.zeros(x.shape[0], 1, device="cpu")
        for each in (labels, z, *(extras or {}).values()):
            result = result if each is None else result * each
        return result


EXPORTED = (X,), {"bias": Z.clone(), "extras": {"a": Z.clone()}, "z": Z, "y": Y, "k": (2, 3), "labels": None}


def assert_takes_the_models_calls(module):
    model, named = Denoiser(), {"bias": Y, "extras": {"a": X}}
    for args, kwargs in (
        ((X, Y), {"z": Z, **named}),
        ((), {"z": Z, "y": Y, "x": X, "most": math.inf, "k": (2, 3), "device": None, **named}),
        ((X, Y, None, Z, None, {"a": X}), {"bias": Y}),
    ):
        assert_same(module(*args, **kwargs), model(*args, **kwargs))
    for changes, message in (
        ({"z": None}, "z is None"),
        ({"labels": Y}, "labels is tensor"),
        ({"most": 3.0}, "most is 3.0.*its default, inf"),
        ({"device": X}, "device is a tensor"),
        ({"act": torch.sin}, "act is.*a call without it"),
        ({"k": (2, 4)}, r"k\[1\] is 4"),
        ({"extras": None}, "extras is None"),
    ):
        with pytest.raises(ValueError, match=message):
            module(X, Y, **{"z": Z, **named, **changes})
    with pytest.raises(ValueError, match="bias is left out"):
        module(X, Y, z=Z, extras={"a": X})


def test_after_the_users_own_export():
    module = compiled(Denoiser(), *EXPORTED)
    assert_takes_the_models_calls(module)
    assert list(inspect.signature(module.forward).parameters) == list(
        inspect.signature(Denoiser().forward).parameters
    )


def test_after_pickling():
    torch.save(compiled(Denoiser(), *EXPORTED, dryrun=True), file := io.BytesIO())
    assert_takes_the_models_calls(torch.load(io.BytesIO(file.getvalue()), weights_only=False))


def test_a_number_that_may_change_has_its_default():
    model = Stateful(lambda self, x, scale=3.0, mask=None: x * scale)
    module = compiled(model, (X,), {"scale": 2.0}, entry="compile")
    for call in (lambda f: f(X), lambda f: f(X, 5.0, None), lambda f: f(mask=None, x=X, scale=4.0)):
        assert_same(call(module), call(model))


def test_a_default_that_was_not_exported_raises():
    module = compiled(Stateful(lambda self, x, flip=False: -x if flip else x + 1), (X, True), entry="compile")
    with pytest.raises(ValueError, match="flip is False"):
        module(X)


def test_variable_arguments():
    model = Stateful(lambda self, x, *rest, k=2, **more: x * k - rest[0] + rest[1] * more["last"])
    module = compiled(model, (X, Y, Z), {"last": X.clone()}, entry="compile")
    assert_same(module(X, Z, Y, last=Z, k=2), model(X, Z, Y, last=Z))
    with pytest.raises(TypeError, match="other"):
        module(X, Y, Z, last=X, other=1)


class Scaled(torch.nn.Module):
    def forward(self, x, y, scale=1.0):
        return x * scale - y


def with_another_default(forward):
    return functools.wraps(forward)(lambda *args, scale=3.0: forward(*args, scale=scale))


@pytest.mark.parametrize("entry", ["dynamo.compile", "compile"])
@pytest.mark.parametrize(
    "intercept",
    [
        lambda model: setattr(model, "forward", with_another_default(model.forward)),
        lambda model: model.register_forward_pre_hook(lambda _, args: tuple(2 * each for each in args)),
    ],
    ids=["a wrapper", "a hook"],
)
def test_behind_the_users_own_code_only_the_exported_call_is_known(intercept, entry):
    intercept(model := Scaled())
    module = compiled(model, (X, Y), entry=entry)
    assert_same(module(X, Y), model(X, Y))
    for call in (lambda: module(X, Y, scale=1.0), lambda: module(X, y=Y)):
        with pytest.raises(TypeError):
            call()


def test_a_model_that_gets_no_engine():
    module = compiled(Scaled(), (X, Y), entry="compile", min_block_size=5)
    assert_same(module(y=Y, x=X, scale=1.0), X - Y)
    with pytest.raises(ValueError, match="y is"):
        module(X, Y[0])


def test_an_ordered_dict_keeps_its_order():
    model, given = Stateful(lambda self, batch: batch["p"] - batch["q"]), OrderedDict(p=X, q=Y)
    module = compiled(model, (given,), entry="compile")
    assert_same(module(given), model(given))
    with pytest.raises(ValueError, match=r"compiled for the order \['p'\], \['q'\]"):
        module(OrderedDict(q=Y, p=X))


def test_a_dict_in_another_order_raises_only_where_that_matters():
    given, swapped = {"p": X, "q": Y}, {"q": Y, "p": X}
    free = Stateful(lambda self, batch: {name: each + batch["q"] for name, each in batch.items()})
    torch.testing.assert_close(compiled(free, (given,), entry="compile")(swapped), free(swapped))
    joined = Stateful(lambda self, batch: torch.cat(list(batch.values())) * 2)
    module = compiled(joined, (given,), entry="compile")
    assert_same(module(given), joined(given))
    with pytest.raises(ValueError, match=r"batch is in the order \['q'\], \['p'\]"):
        module(swapped)


class Joined(torch.nn.Module):
    def forward(self, x, gain=2, **parts):
        return torch.cat([x, *parts.values()]) * gain


class Named(torch.nn.Module):
    def forward(self, x, **parts):
        return x + parts["p"] - parts["q"]


@pytest.mark.parametrize("is_pickled", [False, True])
def test_keywords_in_another_order_raise_only_where_that_matters(is_pickled):
    free = compiled(Named(), (X,), {"p": Y, "q": Z}, entry="compile")
    assert_same(free(X, q=Z, p=Y), Named()(X, q=Z, p=Y))
    module = compiled(Joined(), (X,), {"q": Y, "p": Z}, entry="compile", dryrun=is_pickled)
    if is_pickled:
        torch.save(module, file := io.BytesIO())
        module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(module(q=Z, x=X, p=Y), Joined()(q=Z, x=X, p=Y))
    for keywords in ({"p": Z, "q": Y}, {"q": Y}):
        with pytest.raises(ValueError, match="compiled for q, p, in that order"):
            module(X, **keywords)


def test_without_the_models_class_a_keyword_takes_no_position():
    program = torch.export.export(Stateful(lambda self, x, a, b: x + a - b), (X,), {"b": Y, "a": Z})
    for node in program.graph.nodes:  # as in a file from another process
        if "nn_module_stack" in node.meta:
            node.meta["nn_module_stack"] = {"L__self__": ("", "elsewhere.Model")}
    with trtparity.enabled(), without_gpu():
        module = host().dynamo.compile(
            program, arg_inputs=[X], kwarg_inputs={"b": Y, "a": Z}, min_block_size=1
        )
    assert_same(module(X, a=Y, b=Z), X + Y - Z)
    with pytest.raises(TypeError):
        module(X, Y, Z)
