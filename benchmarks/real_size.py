"""CPU time and peak memory at the sizes that people ship, with random weights.

Each row runs in a process of its own. The largest needs 24 GB, and all of them take about an hour.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch.export import ExportedProgram

import trtparity
from benchmarks import measure
from trtparity import progress
from trtparity._host.loading import host
from trtparity.testing import without_gpu

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
_BOTH_LLAMAS = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_GROUP = 128
_GPU = "8.6"


class Case(NamedTuple):
    program: ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    profiles: list[dict[str, Any]] | None = None


def _config(shape: dict[str, int], changes: dict[str, int], **more: Any) -> Any:
    return transformers.LlamaConfig(**(_BOTH_LLAMAS | shape | changes), max_position_embeddings=8192, **more)


def _llama_1b(changes: dict[str, int]) -> Any:
    config = _config(LLAMA_1B, changes, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)


def _in_int4(llm: Any) -> Any:
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    quantize_(llm, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    return llm


def _write_packed_checkpoint(config: Any, folder: Path) -> None:
    """As llm-compressor writes W4A16. The model never exists in floats."""
    from compressed_tensors import quantization as ct
    from safetensors.torch import save_file

    with torch.device("meta"):
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    tensors = {}
    for name, shape in shapes.items():
        if name.endswith("proj.weight"):
            rows, columns = shape
            # The nibbles 1 to 15 are the codes -7 to 7, whose mean is 0, as a trained weight's is.
            pairs = torch.tensor([16 * high + low for high in range(1, 16) for low in range(1, 16)])
            drawn = torch.randint(len(pairs), (rows * columns // 2,), dtype=torch.int32)
            packed = pairs.to(torch.uint8).index_select(0, drawn).view(rows, -1)
            tensors[f"{name}_packed"] = packed.view(torch.int32)
            tensors[f"{name}_scale"] = torch.empty(rows, columns // _GROUP).uniform_(0.002, 0.005).half()
            tensors[f"{name}_shape"] = torch.tensor(shape)
        else:
            values = torch.empty(shape, dtype=torch.float16)
            tensors[name] = values.fill_(1) if len(shape) == 1 else values.uniform_(-0.035, 0.035)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.quantization_config = ct.QuantizationConfig(
        config_groups={"group_0": ct.preset_name_to_scheme("W4A16", ["Linear"])},
        ignore=["lm_head"],
        format="pack-quantized",
        quantization_status="compressed",
    ).model_dump(mode="json")
    config.save_pretrained(folder)


def _packed_llama_8b(changes: dict[str, int]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        _write_packed_checkpoint(_config(LLAMA_8B, changes), Path(folder))
        llm = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
        return trtparity.prepare(llm)


def _smollm(changes: dict[str, int]) -> Any:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16, **changes)


def _chat(llm: Any) -> Case:
    """The recipe in docs/recipes.md, for one conversation."""
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    llm.generation_config.update(use_cache=True, cache_implementation="static")
    chat = TorchExportableModuleWithStaticCache(llm.eval(), 1, 1024, torch.device("cpu"))
    tokens = torch.export.Dim("tokens", min=1, max=128)
    given = {"input_ids": torch.tensor([[504, 3575, 282]]), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    with torch.no_grad():
        program = torch.export.export(chat, (), given, dynamic_shapes=shapes, strict=True)
    prefill, decode = {"input_ids": [(1, 2), (1, 32), (1, 128)]}, {"input_ids": [(1, 1)] * 3}
    return Case(program, (), given, [prefill, decode])


def _prompt(llm: Any) -> Case:
    """Without a cache, so that stock Torch-TensorRT builds one engine too."""
    from benchmarks.checkpoint_writers import Logits

    args = (torch.arange(16)[None],)
    with torch.no_grad():
        return Case(torch.export.export(Logits(llm), args), args, {})


def _vae_decoder(changes: dict[str, int]) -> Case:
    """Stable Diffusion 1.5's, from latents to 512 by 512 pixels."""
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        **{"layers_per_block": 2, **changes},
    )
    decoder = torch.nn.Sequential(vae.post_quant_conv, vae.decoder).half().eval()
    args = (torch.randn(1, 4, 64, 64).half(),)
    with torch.no_grad():
        return Case(torch.export.export(decoder, args), args, {})


DECODERS: dict[str, Callable[[dict[str, int]], Any]] = {
    "smollm-int4": lambda changes: _in_int4(_smollm(changes)),
    "1b-fp16": _llama_1b,
    "1b-int4": lambda changes: _in_int4(_llama_1b(changes)),
    "8b-packed": _packed_llama_8b,
}
COMPILED = ("1b-fp16", "1b-int4")
SAVED = ("smollm-int4", "vae", "1b-int4", "1b-fp16", "8b-packed")
WORK = ("stock", "compile", "save", "save-unchecked")


def case_of(model: str, work: str, changes: dict[str, int]) -> Case:
    torch.manual_seed(0)
    if model == "vae":
        return _vae_decoder(changes)
    llm = DECODERS[model](changes)
    return _chat(llm) if work.startswith("save") else _prompt(llm)


def _compile(case: Case, with_plugin: bool) -> tuple[int, str]:
    if with_plugin:
        trtparity.enable()
    with without_gpu(gpu=_GPU) as partitions:
        host().dynamo.compile(case.program, arg_inputs=list(case.args))
    return sum(each.engine_bytes for each in partitions), f"{len(partitions)} engine(s)"


def _save(case: Case, check: bool) -> tuple[int, str]:
    options = {"kwargs": case.kwargs, "profiles": case.profiles, "gpu": _GPU, "check": check}
    with tempfile.TemporaryDirectory() as folder, progress.shown_on(sys.stderr, always=True):
        report = trtparity.save(case.program, case.args, Path(folder, "model.pt2"), **options)
    print(report, file=sys.stderr)
    return report.engine_bytes, f"{report.engines} engine(s), compared: {report.compared}"


def _weight_bytes(program: ExportedProgram) -> int:
    def memories(tensor: Any) -> dict[int, int]:
        if hasattr(tensor, "__tensor_flatten__"):  # torchao's weights
            parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return dict(pair for part in parts for pair in memories(part).items())
        return {tensor.data_ptr(): tensor.nbytes}

    return sum(dict(pair for x in program.state_dict.values() for pair in memories(x).items()).values())


def _measure(model: str, work: str, changes: dict[str, int]) -> list[str]:
    """Of the work alone, after the export. The peak is the whole process's, with the model and PyTorch."""
    measure.quiet()
    case = case_of(model, work, changes)
    weights, start = _weight_bytes(case.program), time.process_time()
    with measure.cost():  # which resets the peak
        if work.startswith("save"):
            engines, result = _save(case, check=work == "save")
        else:
            engines, result = _compile(case, with_plugin=work == "compile")
    seconds, peak = time.process_time() - start, measure.status_bytes("VmHWM")
    return [*(f"{each / 1e9:.2f}" for each in (weights, engines, peak)), f"{seconds:.0f}", result]


def _in_own_process(model: str, work: str, changes: list[str]) -> list[str]:
    command = [sys.executable, "-m", "benchmarks.real_size", model, "--work", work, "--here"]
    with measure.step(f"{model}, {work}"):
        done = subprocess.run([*command, "--config", *changes], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        return ["-", "-", "-", "-", f"ended with status {done.returncode}"]
    return list(json.loads(done.stdout.splitlines()[-1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(SAVED)}; default: all")
    parser.add_argument("--work", choices=WORK, help="default: save, and for two models both compiles")
    parser.add_argument(
        "--config", nargs="*", default=[], metavar="NAME=NUMBER", help="such as num_hidden_layers=2"
    )
    parser.add_argument("--here", action="store_true", help="measure one row in this process, as JSON")
    options = parser.parse_args()
    if unknown := set(options.models) - set(SAVED):
        parser.error(f"no model {', '.join(sorted(unknown))}; choose from {', '.join(SAVED)}")
    if options.here:
        changes = {name: int(number) for name, number in (each.split("=") for each in options.config)}
        print(json.dumps(_measure(options.models[0], options.work or "save", changes)))
        return 0
    rows = []
    for model in options.models or SAVED:
        usual = ("stock", "compile", "save") if model in COMPILED else ("save",)
        for work in [options.work] if options.work else usual:
            rows.append([model, work, *_in_own_process(model, work, options.config)])
    measure.quiet()
    header = ["Model", "Work", "Weights GB", "Engines GB", "Peak GB", "CPU s", "Result"]
    measure.print_table(f"Real sizes ({measure.hardware()})", header, rows)
    return int(any(row[2] == "-" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
