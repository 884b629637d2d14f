"""Runs each recipe as docs/recipes.md has it, offline, and compares its results with the library's own.

diffusers and Ultralytics lie beside the venv, so `make test` runs their recipes in a process of their own.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import trtparity
from examples import generate
from tests.beside_eager import assert_close
from tests.recipes import small_models

PAGE = Path(__file__).parents[2] / "docs/recipes.md"


def code_of(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Runs the section with that heading. Gives its variables, and the `reports` of what it saved."""
    start, *sections = PAGE.read_text().split("\n## ")
    reports, save = {}, trtparity.save

    def save_and_note(model, args, path, **options):
        reports[path] = save(model, args, path, **options)

    def run(heading, **given):
        (section,) = (each for each in sections if each.startswith(f"{heading}\n"))
        for code in code_of(start + section):
            exec(compile(code, f"{PAGE}, {heading}", "exec"), given)
        return SimpleNamespace(**given, reports=reports)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(trtparity, "save", save_and_note)
    with trtparity.testing.without_gpu():
        yield run


@pytest.fixture
def pretrained(monkeypatch):
    return lambda kind, made: monkeypatch.setattr(kind, "from_pretrained", lambda *_, **__: made)


def assert_one_engine_each(reports):
    for report in reports.values():
        assert (report.engines, [each.op for each in report.nodes if each.outcome == "refused"]) == (1, [])


@pytest.mark.side_library
def test_a_diffusers_pipeline(recipe, pretrained):
    import diffusers

    pretrained(diffusers.DiffusionPipeline, pipe := small_models.pipeline())
    done = recipe("A diffusers pipeline")
    assert_one_engine_each(done.reports)
    assert done.reports["unet.pt2"].compared == "outputs"
    assert "FP8" in done.reports["unet-fp8.pt2"].constants
    assert [each[0].size for each in done.images.values()] == [(384, 256)] * 2

    def latents(forward):
        pipe.unet.forward, seed = forward, torch.Generator().manual_seed(0)
        sizes = {"height": 320, "width": 256, "num_inference_steps": 2}
        return pipe("a harbour", generator=seed, output_type="latent", **sizes).images.float()

    del pipe.unet.forward
    wanted = latents(pipe.unet.forward)
    for file, tolerance in (("unet.pt2", 0.005), ("unet-fp8.pt2", 0.2)):
        assert (latents(trtparity.load(file)) - wanted).norm() < tolerance * wanted.norm()


@pytest.mark.side_library
def test_an_ultralytics_yolo(recipe, monkeypatch):
    import ultralytics

    monkeypatch.setattr(ultralytics, "YOLO", lambda _: SimpleNamespace(model=small_models.yolo()))
    done = recipe("An Ultralytics YOLO", photos=list(torch.rand(3, 1, 3, 64, 64).half()))
    assert_one_engine_each(done.reports)
    with torch.no_grad():
        assert_close(trtparity.load("yolo.pt2")(done.photos[2]), done.network(done.photos[2]), 2e-2)
        (wanted,) = done.non_max_suppression(done.int8.module()(done.photos[1]))
    assert len(done.found[0]) == pytest.approx(len(wanted), rel=0.2)
    assert len(wanted) > 0


def test_a_torchvision_detector(recipe, monkeypatch):
    from torchvision.models import detection
    from torchvision.ops import boxes

    model, photo = small_models.retinanet().eval(), torch.rand(3, 60, 80)
    with torch.no_grad():
        (wanted,) = model([photo])
    (failure,) = trtparity.check(model, ([photo],)).failures
    assert "torchvision.ops.boxes.batched_nms" in failure.message

    monkeypatch.setattr(boxes, "batched_nms", boxes.batched_nms)  # which the recipe replaces
    monkeypatch.setattr(detection, "retinanet_resnet50_fpn", lambda **_: model)
    done = recipe("A torchvision detector", photo=photo)
    assert 1 < len(wanted["labels"]) < 50
    torch.testing.assert_close(done.found, wanted, rtol=1e-4, atol=1e-3)

    two_stages = small_models.faster_rcnn()
    (failure,) = trtparity.check(two_stages, ([photo],)).failures
    assert "Compile model.backbone alone" in failure.message
    with torch.no_grad():
        wanted = two_stages([photo])
        trtparity.save(two_stages.backbone, (two_stages.transform([photo])[0].tensors,), "backbone.pt2")
        two_stages.backbone.forward = trtparity.load("backbone.pt2")
        torch.testing.assert_close(two_stages([photo]), wanted, rtol=1e-4, atol=1e-3)


def test_whisper(recipe, pretrained):
    pretrained(transformers.WhisperForConditionalGeneration, model := small_models.whisper())
    done = recipe("Whisper", features=torch.randn(1, 80, 40), prompt=torch.tensor([[1, 2, 3]]))
    assert_one_engine_each(done.reports)
    text = torch.cat([done.prompt, *done.tokens], 1)
    wanted = model(done.features, decoder_input_ids=text[:, :-1]).logits[:, 2:].argmax(-1)
    assert wanted.tolist() == text[:, 3:].tolist()
    assert len(wanted.unique()) > 3


def test_an_embedding_model(recipe, pretrained):
    pretrained(transformers.AutoTokenizer, small_models.tokenizer())
    pretrained(transformers.AutoModel, small_models.bert())
    done = recipe("An embedding model")
    assert_one_engine_each(done.reports)
    alone = [done.embed(*done.tokenized(each)) for each in ("One", "more batch,", "of another size.")]
    torch.testing.assert_close(done.vectors, torch.cat(alone), rtol=0, atol=2e-3)


def test_a_mixture_of_experts(recipe, pretrained):
    model = small_models.causal("olmoe", num_experts=4, num_experts_per_tok=2)
    ids, calls = torch.tensor([[5, 17, 3]]), {"use_cache": False}
    wanted = model(ids, **calls).logits
    assert 'set_experts_implementation("batched_mm")' in str(trtparity.check(model, (ids,), kwargs=calls))

    model.set_experts_implementation("eager")
    assert '("batched_mm")' in trtparity.check(model, (ids,), kwargs=calls).failures[0].message

    pretrained(transformers.AutoModelForCausalLM, model)
    done = recipe("A mixture of experts")
    assert_one_engine_each(done.reports)
    assert_close(done.logits, wanted, 2e-2)


@pytest.fixture
def small_llama(pretrained):
    llama = small_models.causal("llama", intermediate_size=64, vocab_size=4096)
    pretrained(transformers.AutoModelForCausalLM, llama)
    pretrained(transformers.AutoTokenizer, small_models.tokenizer())


@pytest.mark.usefixtures("small_llama")
def test_a_chat_model(recipe):
    done = recipe("A chat model")
    assert_one_engine_each(done.reports)

    def checked_texts(prompts, start=0):
        answers = done.generate(done.chat, prompts, 4, start)
        assert all(
            generate.is_greedy_in_eager(done.llm, *each) for each in zip(prompts, answers, strict=True)
        )
        return [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]

    checked_texts([np.random.default_rng(size).integers(128, size=size).tolist() for size in (133, 131)])
    texts = checked_texts([[7], [9, 2, 5, 6]])  # a new conversation
    checked_texts([[*texts[0], 3, 4], [*texts[1], 8]], start=1 + 4 - 1)


@pytest.mark.weekly
@pytest.mark.usefixtures("small_llama")
def test_the_generation_example():
    assert generate.main() == 0
