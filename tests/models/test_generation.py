"""Generation with padded prompts, both of transformers' caches and sampling, on a Llama of one layer."""

import pytest
import torch
import transformers
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import trtparity
from benchmarks.architectures import configured, prompts
from tests.models.generation import Generator, sample
from tests.support import assert_identical


@pytest.mark.weekly
@pytest.mark.parametrize("kind", ["static", "dynamic"])
@torch.no_grad()
def test_greedy_tokens_equal_eagers(kind):
    config = configured("llama", intermediate_size=64, initializer_range=0.3, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    generate = Generator(model, kind)
    assert [len(list(each.children())) for each in (generate.prefill, generate.decode)] == [1, 1]
    in_place = [len(next(each.children()).aliased_io) for each in (generate.prefill, generate.decode)]
    assert in_place == ([2, 2] if kind == "static" else [0, 0])
    for given in (prompts(3, 11), prompts(1, 1)):
        eager = model.generate(**given, do_sample=False, max_new_tokens=6)[:, -6:]
        assert torch.equal(generate(*given.values(), 6), eager)


def test_top_p_draws_from_the_nucleus_in_proportion():
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(90, 4).contiguous()
    args = (logits, torch.tensor([0.8]), (torch.arange(90.0)[:, None] + 0.5) / 90)
    assert sample(*args).flatten().bincount().tolist() == [0, 50, 15, 25]
    assert_identical(sample, args)


@pytest.mark.parametrize("stable", [None, True])
def test_the_report_says_how_to_sort_a_vocabulary_in_the_engine(stable):
    def nucleus(logits):
        ordered = logits.sort(descending=True, **({"stable": stable} if stable else {}))[0]
        return ordered.softmax(-1).cumsum(-1)

    report = trtparity.check(nucleus, (torch.randn(1, 5000),), min_block_size=1)
    assert report.ok
    assert "to stay in the engine, take topk(k) with k <= 3840" in " ".join(str(report).split())
