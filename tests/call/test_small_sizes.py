"""Export takes a dynamic size for 2 or more. At 0 or 1, the compiled module is the model, or it raises."""

import gc
import weakref

import pytest
import torch
from torch import randn
from torch.export import Dim

import trtparity
from tests.call.plain import Stateful, compiled
from trtparity._host.loading import host
from trtparity.testing import without_gpu


def ranged(*shape, dtype=torch.float32):
    """Each None in the shape is an axis of 1 to 8."""
    ends = ([size or each for size in shape] for each in (1, 4, 8))
    return host().Input(**dict(zip(("min_shape", "opt_shape", "max_shape"), ends, strict=True)), dtype=dtype)


def compile_ranged(model, *inputs, **settings):
    with trtparity.enabled(), without_gpu() as engines:
        return host().compile(model, ir="dynamo", inputs=inputs, min_block_size=1, **settings), engines


def centred(self, x):
    return x + 1 if x.shape[0] == 1 else x - x.mean(0)


def counting(self, x):
    if len(x.shape) == 2 and not x.shape[0] - 1:
        self.a.add_(1)
    else:
        self.a.add_(2)
    return x * self.b


def writes_to_a_copy(self, x):
    doubled = x * 2
    doubled.T.contiguous().add_(1)
    return doubled


DIFFERENT = {
    "a branch": centred,
    "a branch on state": counting,
    "a branch that only negative values show": lambda self, x: x * 2 if x.numel() > 3 else x.abs() * 2,
    "a branch that only large values show": lambda self, x: x * 2 if x.shape[0] > 1 else x.clamp(max=50) * 2,
    "a copy that is a view for one row": writes_to_a_copy,
    "a loop": lambda self, x: x + sum(self.a for _ in range(min(x.shape[0], 2))),
    "a squeeze": lambda self, x: x.squeeze().softmax(0).view(-1, 3),
    "a padding that eager refuses": lambda self, x: torch.nn.functional.pad(x.T, (1, 1), mode="reflect"),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_size_one_is_refused_where_the_model_differs(name):
    model = Stateful(DIFFERENT[name])
    module, engines = compile_ranged(model, ranged(None, 3))
    assert model.a.tolist() == [0, 1, 2]
    assert [tuple(x.shape["min_shape"]) for each in engines for x in each.inputs if x.name == "x"] == [(2, 3)]
    torch.testing.assert_close(module(x := randn(2, 3)), model(x))
    with pytest.raises(ValueError, match=r"x.shape\[0\] >= 2"):
        module(randn(1, 3))


def test_a_branch_on_integers_shows_though_the_example_is_zeros(caplog):
    model = Stateful(lambda self, x: x * 2 if x.shape[0] == 1 else x * 3)
    module, _ = compile_ranged(model, ranged(None, dtype=torch.int64))
    assert "differs from its export where x.shape[0] is 1" in caplog.text
    with pytest.raises(ValueError, match="has the shape"):
        module(torch.tensor([5]))


@pytest.mark.parametrize(
    ("padding", "dtype"), [(50256, torch.int64), (-100, torch.int64), (0, torch.float32)]
)
def test_a_branch_that_only_a_padding_value_shows_is_refused(padding, dtype):
    model = Stateful(
        lambda self, x: x.sum(1) if x.shape[0] == 1 else (x * (x != padding) + (x == padding)).sum(1)
    )
    module, _ = compile_ranged(model, ranged(None, 3, dtype=dtype))
    with pytest.raises(ValueError, match="has the shape"):
        module(torch.tensor([[5, 6, padding]], dtype=dtype))


def agreeing(self, x):
    rows = x.squeeze()
    rows = rows[None] if rows.dim() == 1 else rows
    heads, is_prompt = rows[None], bool(x.shape[0] > 1)
    attended = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=is_prompt)
    return attended, x[0] if x.shape[0] == 1 else x.mean(0)


def test_size_one_is_kept_where_the_branches_agree(caplog):
    module, _ = compile_ranged(model := Stateful(agreeing), ranged(None, 3))
    torch.testing.assert_close(module(x := randn(1, 3)), model(x))
    assert "differs" not in caplog.text
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_only_the_combination_that_differs_is_refused():
    model = Stateful(lambda self, x: x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x * 3)
    module, _ = compile_ranged(model, ranged(None, None))
    for x in (randn(1, 5), randn(5, 1)):
        torch.testing.assert_close(module(x), model(x))
    with pytest.raises(ValueError, match="has the shape"):
        module(randn(1, 1))


def test_a_window_that_the_example_is_too_short_to_show_is_refused():
    def step(self, queries, keys):
        scores = queries @ keys.T
        return (scores[:, -4:] if queries.shape[0] == 1 else scores).sum(1)

    module, _ = compile_ranged(Stateful(step), ranged(None, 3), ranged(None, 3))
    with pytest.raises(ValueError, match="has the shape"):
        module(randn(1, 3), randn(7, 3))


def test_a_decoder_may_skip_the_mask_of_its_one_token_but_not_that_of_the_past():
    def own(self, x, attention_mask):
        return x.cumsum(1) if x.shape[1] == 1 else (x * attention_mask).cumsum(1)

    def past(self, x, attention_mask):
        return x * (attention_mask.shape[1] if x.shape[1] == 1 else attention_mask.sum(1, keepdim=True))

    args = randn(2, 1), torch.ones(2, 1, dtype=torch.int64)
    module, _ = compile_ranged(model := Stateful(own), ranged(2, None), ranged(2, None, dtype=torch.int64))
    torch.testing.assert_close(module(*args), model(*args))
    module, _ = compile_ranged(Stateful(past), ranged(2, None), ranged(2, None, dtype=torch.int64))
    with pytest.raises(ValueError, match="has the shape"):
        module(randn(2, 1), torch.tensor([[0, 1], [1, 1]]))


def test_a_branch_at_size_zero_is_refused():
    model = Stateful(lambda self, past, x: torch.cat([past, x]) * (1 if past.shape[0] == 0 else 2))
    module, _ = compile_ranged(model, ranged(None), randn(2))
    torch.testing.assert_close(module(*(args := (randn(1), randn(2)))), model(*args))
    with pytest.raises(ValueError, match=r"past.shape\[0\] >= 1"):
        module(randn(0), randn(2))


def test_a_program_is_refused_where_its_own_op_takes_another_shape():
    model = Stateful(lambda self, x: x.sum(1).squeeze().sigmoid())
    with pytest.raises(ValueError, match=r"x.shape\[0\] >= 2"):
        compiled(model, (randn(4, 3),), dynamic_shapes=({0: Dim.AUTO},))(randn(1, 3))


def test_unnamed_inputs_are_equal_only_where_the_model_needs_that():
    def step(self, queries, keys, values):
        return (queries @ keys.T).softmax(-1) @ values

    module, _ = compile_ranged(model := Stateful(step), *(ranged(None, 3) for _ in range(3)))
    torch.testing.assert_close(module(*(args := (randn(2, 3), randn(7, 3), randn(7, 3)))), model(*args))
    with pytest.raises(ValueError, match="has the shape"):
        module(randn(2, 3), randn(7, 3), randn(6, 3))


@pytest.mark.parametrize("entry", ["compile", "torch.compile"])
def test_an_encoder_gives_its_fast_paths_values_in_padded_tokens(entry):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 1, norm=torch.nn.LayerNorm(8))
    torch.nn.init.normal_(encoder.norm.bias)
    model = Stateful(lambda self, x, mask: self.encoder(x, src_key_padding_mask=mask).mean(1))
    model.encoder = encoder
    x, at_the_end = randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    module = compiled(model.eval(), (x, at_the_end), entry=entry)
    with torch.no_grad():
        for mask in (at_the_end, at_the_end.flip(1)):
            torch.testing.assert_close(module(x, mask), model(x, mask))
