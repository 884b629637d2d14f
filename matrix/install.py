"""Installs trtparity as a user would, outside the checkout, and runs it. `make test-install` calls this."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from matrix.workspace import ROOT

MOST_IMPORT_SECONDS = 0.1
SAVE_MODEL = """
import torch
class Positions(torch.nn.Module):
    def forward(self, x):
        return x.cumsum(0)
x = torch.tensor([2**24, 1, 1, 1, 1, 1], dtype=torch.int32)
torch.export.save(torch.export.export(Positions(), (x,)), "model.pt2")

import trtparity
class Fp8Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(64, 64).to(torch.float8_e4m3fn))
        self.register_buffer("scale", torch.full((64, 1), 0.125))
    def forward(self, x):
        return x @ trtparity.dequantize(self.codes, self.scale, dtype=x.dtype).T
shapes = ({0: torch.export.Dim("rows", max=16)},)
x = torch.randn(4, 64).half()
torch.export.save(torch.export.export(Fp8Linear(), (x,), dynamic_shapes=shapes), "fp8.pt2")
"""
TIME_IMPORT = """
import time, torch
start = time.perf_counter()
import trtparity
print(time.perf_counter() - start, trtparity.__file__)
"""


def require(condition, claim):
    print(f"{'passed' if condition else 'FAILED'}  {claim}", flush=True)
    if not condition:
        sys.exit(1)


def run(*command, folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result


def names_in(archive):
    if archive.suffix == ".whl":
        return zipfile.ZipFile(archive).namelist()
    with tarfile.open(archive) as opened:
        return opened.getnames()


def build_archives(folder):
    """From the last commit, as the git URL gives it. The wheel is built from the sdist."""
    run("git", "clone", "--quiet", ROOT, "clone", folder=folder)
    run(sys.executable, "-m", "venv", "tools", folder=folder)
    run("tools/bin/python", "-m", "pip", "install", "build", folder=folder)
    run("tools/bin/python", "-m", "build", "--outdir", "dist", "clone", folder=folder)
    (wheel,), (sdist,) = folder.glob("dist/*.whl"), folder.glob("dist/*.tar.gz")
    clone = folder / "clone"
    wanted = [
        *(each.relative_to(clone).as_posix() for each in clone.glob("trtparity/**/*.py")),
        "trtparity/py.typed",
        "LICENSE",
    ]
    for archive in (wheel, sdist):
        names = names_in(archive)
        complete = all(any(f"/{name}".endswith(f"/{each}") for name in names) for each in wanted)
        require(complete, f"{archive.name} holds every module, py.typed and the licence")
    return wheel


def try_building(folder):
    for gpu, stored in (("8.6", "HALF"), ("8.9", "FP8")):
        engine = folder / f"{gpu}.engine"
        command = ("user/bin/trtparity", "build", "fp8.pt2", "-o", engine, "--gpu", gpu, "--json")
        # By default, RTX 1.6 stores these as floats on any target, since it has no kernel for them.
        report = json.loads(run(*command, "--prefer", "size", "--html", "page.html", folder=folder).stdout)
        is_whole = engine.stat().st_size == report["engine_bytes"] and (folder / "page.html").stat().st_size
        require(
            is_whole and report["gpu"] == gpu and report["constants"].get(stored, 0) >= 64 * 64,
            f"`trtparity build` writes an engine for {gpu} that stores FP8 weights as {stored}",
        )


def try_install(folder, source, url):
    python = folder / "user/bin/python"
    run(python, "-m", "pip", "install", f"trtparity[rtx] @ {url}", folder=folder)
    run(python, "-c", SAVE_MODEL, folder=folder)
    report = run("user/bin/trtparity", "check", "model.pt2", "--min-block-size=1", "--json", folder=folder)
    require(json.loads(report.stdout)["ok"], f"`trtparity check` passes after an install from {source}")

    example, shown = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[:2]
    printed = run(python, "-c", example, folder=folder).stdout.splitlines()
    require({*shown.splitlines()} <= {*printed, "  ..."}, "the README's first example prints what it shows")

    imports = [run(python, "-c", TIME_IMPORT, folder=folder) for _ in range(5)]
    require(
        all(len(each.stdout.splitlines()) == 1 and not each.stderr for each in imports),
        "the import prints nothing",
    )
    seconds, _, location = min(
        (each.stdout.strip().partition(" ") for each in imports), key=lambda each: float(each[0])
    )
    require(Path(location).is_relative_to(folder / "user"), "the installed copy is the one imported")
    claim = f"`import trtparity` adds {1000 * float(seconds):.0f} ms after `import torch`, at best of 5"
    require(float(seconds) < MOST_IMPORT_SECONDS, claim)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        wheel = build_archives(folder)
        print("Installing PyTorch and Torch-TensorRT into a new environment; this takes minutes.", flush=True)
        run(sys.executable, "-m", "venv", "user", folder=folder)
        try_install(folder, "the wheel", wheel.as_uri())
        try_building(folder)
        run("user/bin/python", "-m", "pip", "uninstall", "--yes", "trtparity", folder=folder)
        # Older pips take no URL without a host.
        try_install(folder, "a git URL", "git+" + ROOT.as_uri().replace("file://", "file://localhost"))


if __name__ == "__main__":
    main()
