"""The manual's chat recipe: SmolLM2 in INT4 writes text from a saved file. `python -m examples.generate`.

Without a GPU, the evaluator stands in for the file's engine. The build and its check take some minutes.
"""

import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.export import Dim
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import trtparity
from trtparity.testing import without_gpu

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = (["The largest cities of Italy are", "Once upon a time"], ["Water boils at", "My cat"])
BATCH, CACHE_LENGTH, MOST_AT_ONCE, NEW_TOKENS = 2, 1024, 128, 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Tokens = list[int]


def save_chat(llm: torch.nn.Module, path: Path) -> trtparity.Report:
    llm.generation_config.update(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(llm.eval(), BATCH, CACHE_LENGTH, DEVICE)
    ids = torch.tensor([[504, 3575, 282]] * BATCH, device=DEVICE)
    given = {"input_ids": ids, "cache_position": torch.arange(3, device=DEVICE)}
    tokens = Dim("tokens", min=1, max=MOST_AT_ONCE)
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    program = torch.export.export(cached, (), given, dynamic_shapes=shapes, strict=True)
    profiles = [{"input_ids": [(BATCH, n) for n in each]} for each in ((2, 32, MOST_AT_ONCE), (1, 1, 1))]
    return trtparity.save(program, (), path, kwargs=given, profiles=profiles)


def generate(chat: torch.nn.Module, prompts: list[Tokens], count: int, start: int = 0) -> list[Tokens]:
    """The cache holds the tokens before `start`, so 0 begins new conversations. All rows advance together."""
    rows = [list(each) for each in prompts]
    while (end := min(map(len, rows))) < max(map(len, prompts)) + count:
        end = min(end, start + MOST_AT_ONCE)
        ids = torch.tensor([row[start:end] for row in rows], device=DEVICE)
        logits = chat(ids, cache_position=torch.arange(start, end, device=DEVICE))
        for row, token in zip(rows, logits[:, -1].argmax(-1).tolist(), strict=True):
            if len(row) == end:  # a longer prompt has its own token there
                row.append(token)
        start = end
    return [row[len(prompt) :][:count] for row, prompt in zip(rows, prompts, strict=True)]


def is_greedy_in_eager(llm: torch.nn.Module, prompt: Tokens, answer: Tokens) -> bool:
    logits = llm(torch.tensor([prompt + answer[:-1]], device=DEVICE), use_cache=False).logits
    return logits[0, -len(answer) :].argmax(-1).tolist() == answer


@torch.no_grad()
def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    llm = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float16).to(DEVICE)
    quantize_(llm, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    with tempfile.TemporaryDirectory() as folder, without_gpu() if DEVICE == "cpu" else nullcontext():
        print(save_chat(llm, path := Path(folder, "chat.pt2")))
        chat = trtparity.load(path)
    agrees = True
    for texts in CONVERSATIONS:
        prompts = tokenizer(texts).input_ids
        for prompt, answer in zip(prompts, generate(chat, prompts, NEW_TOKENS), strict=True):
            print(repr(tokenizer.decode(prompt + answer)))
            agrees &= is_greedy_in_eager(llm, prompt, answer)
    print(f"The tokens {'equal' if agrees else 'differ from'} eager's.")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
