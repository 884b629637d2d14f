"""Runs the benchmarks, each in a process of its own so that none inherits another's memory."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys

BENCHMARKS = (
    "decoder",
    "quantized",
    "convolutions",
    "weights",
    "checkpoints",
    "scans",
    "calibration",
    "sensitivity",
    "overhead",
    "check_cost",
    "saving",
    "families",
    "plans",
    "pretrained",
    "real_size",
)
NEED_DIFFUSERS = ("overhead", "plans", "real_size")
ALSO_ON_RTX17 = {
    "decoder": ["FP8"],
    "convolutions": [],
    "plans": ["--dtype=float16"],
    "quantized": ["resnet", "mobilenet", "resnet-fp16"],
    "calibration": ["--table=engines", "--model=ResNet-18"],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; default: all"
    )
    parser.add_argument(
        "--rtx17", metavar="FOLDER", help="a second TensorRT-RTX, for INT8 convolutions and FP8 weights"
    )
    parser.add_argument("--diffusers", metavar="FOLDER", help="where that library is, for the image models")
    options = parser.parse_args()
    if unknown := set(options.only) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(BENCHMARKS)}")
    status = 0
    for name in options.only or BENCHMARKS:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        extra = {"PYTHONPATH": options.diffusers} if options.diffusers and name in NEED_DIFFUSERS else {}
        status |= subprocess.run(command, env=os.environ | extra).returncode
        if options.rtx17 and name in ALSO_ON_RTX17:
            environment = os.environ | {"PYTHONPATH": os.pathsep.join([options.rtx17, *extra.values()])}
            status |= subprocess.run([*command, *ALSO_ON_RTX17[name]], env=environment).returncode
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(main())
