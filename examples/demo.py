"""Three jobs beside stock Torch-TensorRT, through the real builder: `make demo`. It needs no GPU."""

from __future__ import annotations

import copy
import sys
from typing import Any

import torch

import trtparity
from benchmarks import models
from benchmarks.measure import Compile, compile_program, hardware, print_table, quiet, step

HEADER = ["", "stock", "trtparity"]
CHAT, LAYERS, POSITIONS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 4096, 4


class RunningSum(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(0)


def cumsum() -> bool:
    args = (torch.tensor([16777216, 1, 1, 1, 1, 1], dtype=torch.int32),)
    program = models.export(RunningSum(), args)
    compiles = [compile_program(program, args, plugin=plugin, min_block_size=1) for plugin in (False, True)]
    last, wanted = [int(each.module(*args)[-1]) for each in compiles], int(args[0].cumsum(0)[-1])
    title = f"cumsum of int32 {args[0].tolist()}; eager ends at {wanted}"
    print_table(title, HEADER, [["last value", *last]])
    return last[1] == wanted


def of_float(amount: int | None, floats: int) -> str:
    return f"{amount / 1e6:.0f} MB, {amount / floats:.2f} of float" if amount else "-"


def resnet() -> bool:
    with step("ResNet-18: loading, and quantizing with PyTorch's own PT2E on 4 photos"):
        model, (args,) = models.resnet18(), models.photos("test", 1)
        quantizer = models.x86_quantizer(symmetric=True)
        program = models.with_pt2e(model, quantizer, models.photos("calibration", 4))
    with step("ResNet-18: building the float model"):
        floats = compile_program(models.export(model, args), args, plugin=False)
    with step("ResNet-18: building and checking with stock and with trtparity"):
        reports = [trtparity.check(program, args, stock=stock) for stock in (True, False)]
    rows = [
        ["engines", *(each.engines for each in reports)],
        ["matches eager", *(("yes" if each.ok else "NO") if each.engines else "-" for each in reports)],
        ["size", *(of_float(each.engine_bytes, floats.engine_bytes) for each in reports)],
        ["moved in a call", *(of_float(each.bytes_moved, floats.bytes_moved) for each in reports)],
    ]
    print_table("timm/resnet18.a1_in1k in INT8", HEADER, rows)
    print(*reports[1].warnings, sep="\n")
    return reports[1].ok and reports[1].engines == 1


def greedy(decoder: Any, token: torch.Tensor) -> list[int]:
    tokens = []
    for position in range(NEW_TOKENS):
        token = decoder(token, None, torch.tensor([position])).argmax(-1)
        tokens.append(int(token))
    return tokens


@torch.no_grad()
def chat() -> bool:
    import transformers
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    token, position = torch.tensor([[504]]), torch.tensor([0])

    def compiled(model: torch.nn.Module, *plugin: bool) -> list[Compile]:
        program = torch.export.export(copy.deepcopy(model), (token, None, position), strict=True)
        return [compile_program(program, (token, position), plugin=each) for each in plugin]

    with step("SmolLM2: loading, and building it in fp16"):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        llm = transformers.AutoModelForCausalLM.from_pretrained(
            CHAT, dtype=torch.float16, num_hidden_layers=LAYERS
        )
        llm.generation_config.update(use_cache=True, cache_implementation="static")
        model = TorchExportableModuleWithStaticCache(llm.eval(), 1, POSITIONS, torch.device("cpu"))
        (floats,) = compiled(model, True)
    with step("SmolLM2: quantizing with torchao, and building with stock and with trtparity"):
        quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
        both = compiled(model, False, True)
    with step(f"SmolLM2: decoding {NEW_TOKENS} tokens"):
        is_equal = greedy(both[1].module, token) == greedy(model, token)
    rows = [
        ["engines", *("fails" if each.failed else len(each.partitions) for each in both)],
        ["caches updated in place", *(sum(len(x.aliased_io) for x in each.partitions) for each in both)],
        ["moved for a token", *(of_float(each.bytes_moved, floats.bytes_moved) for each in both)],
        ["greedy tokens equal eager's", "not run", "yes" if is_equal else "NO"],
    ]
    print_table(f"{CHAT} in INT4, with a KV cache of {POSITIONS} positions", HEADER, rows)
    print(f"\nCut to {LAYERS} of its 30 layers, to be quick. `python -m examples.generate` runs them all.")
    return is_equal and both[1].is_whole


def main() -> int:
    with step("Importing Torch-TensorRT"):
        quiet()
    results = [part() for part in (cumsum, resnet, chat)]
    print(
        "\nThe real builder built every engine. Bytes moved are from its plan, and are no measured time."
        f"\n`make bench` has the long form.\n{hardware()}"
    )
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
