"""One token beside a KV cache: eager's values over many steps, and no copy of the cache in the plan."""

import copy

import pytest
import torch
from torch.export import Dim
from torch.nn import functional

import trtparity
from benchmarks import caches
from benchmarks.caches import Layer, one_token
from tests.call.plain import Stateful, assert_called_alike, compiled, state_of
from trtparity._host import releases
from trtparity.testing import assert_parity

pytestmark = pytest.mark.skipif(releases.is_before(2, 14), reason="older releases have no KV-cache layer")
CACHE, NEW, QUERY = torch.randn(2, 2, 16, 8), torch.randn(2, 2, 1, 8), torch.randn(2, 4, 1, 8)


def at_each_rows_position(cache, new, position):
    cache[torch.arange(cache.shape[0]), :, position.expand(cache.shape[0])] = new[:, :, 0]
    return cache


def by_scattering(cache, new, position):
    return cache.scatter_(2, position.view(1, 1, 1, 1).expand_as(new), new)


def by_an_index_of_heads(x, times):
    return x[:, torch.arange(x.shape[1] * times) // times]


def by_matmuls_and_an_added_mask(query, key, value, mask):
    lowest = torch.finfo(query.dtype).min
    scores = torch.matmul(query, key.transpose(-1, -2)) * 0.125 + torch.where(mask, 0, lowest).to(query.dtype)
    return torch.matmul(functional.softmax(scores, -1, dtype=torch.float32).to(query.dtype), value)


LAYERS = {
    "index_copy_": ({}, 8, True),
    "indexing": ({"write": caches.by_indexing, "repeat": caches.by_interleaving}, 1, False),
    "rows": ({"write": at_each_rows_position, "attend": caches.by_matmuls}, 4, True),
    "scatter": ({"write": by_scattering, "repeat": by_an_index_of_heads}, 2, False),
    "buffers": ({"buffers": (2, 2, 4096, 64), "attend": by_matmuls_and_an_added_mask}, 2, False),
    "growing": ({"write": caches.by_growing}, 2, True),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_a_token_moves_the_weights_and_the_cache_once(name):
    how, batch, is_dynamic = LAYERS[name]
    args, shapes = one_token(layer := Layer(512, **how), batch, 4096, is_dynamic)
    report = assert_parity(layer, args, dynamic_shapes=shapes, gpu="8.6", sizes="given")
    cache = 2 * batch * 2 * 4096 * 64 * 2 * (3 if name == "growing" else 1)
    floor = sum(each.nbytes for each in layer.parameters()) + cache
    assert 0.99 * floor < report.bytes_moved < 1.25 * floor
    assert not report.warnings


def test_the_static_cache_of_transformers():
    transformers = pytest.importorskip("transformers")
    model = caches.from_transformers(2, 4096, hidden=256)
    given = {"input_ids": torch.tensor([[3], [5]]), "cache_position": torch.tensor([4095])}
    with torch.no_grad():
        program = torch.export.export(model, (), given, strict=True)
    report = assert_parity(program, (), kwargs=given, gpu="8.6")
    assert isinstance(model.model, transformers.LlamaForCausalLM)
    assert report.bytes_moved < 1.25 * sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("name", ["index_copy_", "rows"])
@torch.no_grad()
def test_many_steps_with_left_padding_to_the_last_position(name):
    layer = Layer(256, **LAYERS[name][0]).float()
    (x, position, mask, past), shapes = one_token(layer, 3, 12, is_dynamic=True)
    ours, eagers = ([torch.zeros_like(each).float() for each in past] for _ in range(2))
    module = compiled(layer, (x.float(), position, mask, ours), dynamic_shapes=shapes)
    assert len(module._run_on_acc_0.aliased_io) == 2
    for step in range(2, 12):
        args = torch.randn(x.shape), torch.tensor([step]), mask & (torch.arange(12) <= step)
        torch.testing.assert_close(
            (module(*args, ours), ours), (layer(*args, eagers), eagers), atol=1e-5, rtol=1e-4
        )


def attend_to_the_filled_part(self, keys, values, new, query, mask, start):
    end = start + 1
    keys[:, :, start:end], values[:, :, start:end] = new, -new
    keys, values = (caches.by_expanding(each[:, :, :end], 2) for each in (keys, values))
    return functional.scaled_dot_product_attention(query, keys, values, mask[:, None, None, :end])


@torch.no_grad()
def test_a_slice_is_written_and_read_where_it_lies():
    model, mask = Stateful(attend_to_the_filled_part), torch.arange(16) >= torch.tensor([[0], [3]])
    ours, eagers = ([CACHE.clone(), CACHE * 2] for _ in range(2))
    module = compiled(model, (*ours, NEW, QUERY, mask, 5), dynamic_shapes=[*[None] * 5, Dim.DYNAMIC])
    engine = module._run_on_acc_0
    large = [k for k in engine.plan.kernels if any(each.shape[-2:] == (16, 8) for each in k.tensors)]
    assert (len(engine.aliased_io), len(large)) == (2, 2)
    assert [x.shape["min_shape"] for x in engine.inputs if x.name == "start"] == [(1,)]  # export's range
    with pytest.raises(ValueError, match="start is 0"):
        module(*ours, NEW, QUERY, mask, 0)
    for start in (1, 2, 7, 15):
        args = torch.randn(NEW.shape), QUERY, mask, start
        torch.testing.assert_close((module(*ours, *args), ours), (model(*eagers, *args), eagers))


def put(cache, index, new):
    cache[:, :, index] = new


TWO = torch.randn(2, 2, 2, 8)
IN_PLACE = {
    "from the end": (put, torch.tensor([-1]), NEW),
    "a run": (
        lambda cache, at, new: cache.index_copy_(2, at + torch.arange(2), new),
        torch.tensor([14]),
        TWO,
    ),
    "a slice": (lambda cache, at, new: put(cache, slice(-3, -1), new), torch.tensor([0]), TWO),
    "broadcast": (lambda cache, at, new: put(cache, 3, new[0, 0].half()), torch.tensor([0]), NEW),
}
COPIED = {
    "any positions": (
        lambda cache, at, new: cache.index_copy_(2, at, new),
        torch.tensor([9, 2]),
        TWO,
        "consecutive",
    ),
    "a run that wraps": (
        lambda cache, at, new: put(cache, at + torch.arange(2), new),
        torch.tensor([-1]),
        TWO,
        "consecutive",
    ),
    "a mask of rows": (
        lambda cache, at, new: cache.__setitem__(
            (torch.tensor([False, True]), slice(None), at), new[:, :, 0]
        ),
        torch.tensor([3, 5]),
        NEW,
        "consecutive",
    ),
    "a step": (lambda cache, at, new: put(cache, slice(0, 4, 2), new), torch.tensor([0]), TWO, "consecutive"),
    "another axis": (
        lambda cache, at, new: cache.index_copy_(1, at, cache[:, :1] * 2),
        torch.tensor([1]),
        NEW,
        "axis 2",
    ),
    "old values": (
        lambda cache, at, new: put(cache, at, new + cache.amax()),
        torch.tensor([1]),
        NEW,
        "old values",
    ),
}


def writing(write):
    def step(self, cache, index, new):
        write(cache, index, new)
        return cache.amax(2)

    return Stateful(step)


@pytest.mark.parametrize("name", IN_PLACE)
def test_consecutive_positions_are_written_in_place(name, caplog):
    write, *args = IN_PLACE[name]
    module = compiled(writing(write), (CACHE, *args))
    assert_called_alike(module, writing(write), (CACHE, *args))
    assert module._run_on_acc_0.aliased_io
    assert "not in place" not in caplog.text


@pytest.mark.parametrize("name", COPIED)
def test_any_other_write_is_right_and_warns_of_its_cost(name, caplog):
    write, *args, cause = COPIED[name]
    module = compiled(writing(write), (CACHE, *args))
    assert_called_alike(module, writing(write), (CACHE, *args))
    assert not module._run_on_acc_0.aliased_io
    assert (
        f"the write to cache is not in place, and moves {4 * CACHE.nbytes / 1e6:.3g} MB a call" in caplog.text
    )
    assert cause in caplog.text


def test_a_run_from_the_end_that_a_size_moves_past_it():
    def step(self, cache, new, x):
        put(cache, torch.tensor([-3, -2]) + x.shape[0], new)

    model, args = Stateful(step), (CACHE, TWO, torch.ones(2))
    module = compiled(model, args, dynamic_shapes=(None, None, {0: Dim("size", max=4)}))
    assert_called_alike(module, model, args, calls=1)


@pytest.mark.parametrize("entry", ["dynamo.compile", "torch.compile"])
@torch.no_grad()
def test_a_position_past_the_cache_raises(entry):
    def step(self, keys, values, new):
        at = self.inner.calls + torch.arange(new.shape[2])
        self.inner.calls += new.shape[2]
        return keys.index_copy_(2, at, new).amax(2) + values.index_copy_(2, at, -new).amax(2)

    model, args = Stateful(step), (CACHE.clone(), CACHE.clone(), TWO)
    shapes = (None, None, {2: Dim("tokens", max=32)}) if entry == "dynamo.compile" else None
    module = compiled(model, args, entry=entry, dynamic_shapes=shapes)
    assert_called_alike(module, model, args, calls=8)
    for new in (TWO, TWO.repeat(1, 1, 10, 1)) if shapes else (TWO,):
        with pytest.raises(RuntimeError, match="index_copy is out of range; it must be from 0 to 15"):
            module(*args[:2], new)
    assert state_of(module)["inner.calls"] == 16
    if shapes:
        assert (len(module._run_on_acc_0.aliased_io), module.code.count("_assert_async.msg(")) == (2, 1)


def test_the_report_repeats_that_warning():
    report = assert_parity(
        lambda cache, at, new: cache.index_copy(2, at, new), (CACHE, torch.tensor([1]), NEW)
    )
    assert "write to the given one instead" in report.warnings[0]


def test_heads_that_are_tiled_and_not_repeated_stay_so():
    def attend(query, key):
        tiled = key.repeat(1, 2, 1, 1)
        stacked = key[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)
        return [functional.scaled_dot_product_attention(query, each, each) for each in (tiled, stacked)]

    assert_parity(attend, (QUERY, CACHE))


def test_a_row_whose_keys_are_all_hidden_by_a_finite_score():
    def attend(query, key, hidden):
        key = caches.by_interleaving(key, 2)
        return (query @ key.mT).masked_fill(hidden, -1e9).softmax(-1) @ key

    hidden = (torch.arange(16) < torch.tensor([[4], [16]]))[:, None, None]
    report = assert_parity(attend, (QUERY, CACHE, hidden))
    assert any("trtparity.attend" in node.op for node in report.nodes)


def test_a_prefill_moves_no_more_than_with_its_heads_repeated():
    def attend(query, key, value, mask):
        return functional.scaled_dot_product_attention(
            query, *(caches.by_expanding(x, 4) for x in (key, value)), mask
        )

    args = (
        *(torch.randn(1, heads, 256, 64).half() for heads in (16, 4, 4)),
        torch.ones(256, 256).tril().bool(),
    )
    ours, stock = (
        trtparity.check(attend, copy.copy(args), gpu="8.6", stock=each, min_block_size=1)
        for each in (False, True)
    )
    assert ours.ok
    assert ours.bytes_moved <= stock.bytes_moved + 2 * args[0].nbytes + 2 * args[3].nbytes


def test_a_constant_written_to_a_cache_stays_in_the_engine():
    def step(cache, position, query):
        cache[:, :, position] = 0.5
        return functional.scaled_dot_product_attention(query[:, :2], cache, cache)

    assert "takes no constant" in assert_parity(step, (CACHE, torch.tensor([1]), QUERY)).warnings[0]
