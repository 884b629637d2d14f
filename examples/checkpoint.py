"""A compressed-tensors checkpoint as one engine: `python -m examples.checkpoint [NAME_OR_FOLDER]`.

Without an argument, the library first writes SmolLM2 in W4A16 to a temporary folder. Needs no GPU.
"""

import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM

import trtparity
from benchmarks.checkpoint_writers import Logits, save_compressed_tensors

INPUT_IDS = torch.arange(1, 9)[None]


def write_checkpoint(folder: str) -> str:
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, group_size=64))
    save_compressed_tensors(model, folder, INPUT_IDS, scheme)
    return folder


def main() -> int:
    print("Loading, building and checking; this takes a few minutes.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = AutoModelForCausalLM.from_pretrained(
            sys.argv[1] if sys.argv[1:] else write_checkpoint(folder)
        )
        report = trtparity.check(Logits(trtparity.prepare(model)), (INPUT_IDS,))
    print(report)
    return 0 if report.ok and report.engines == 1 else 1


if __name__ == "__main__":
    sys.exit(main())
