"""The stacks that build engines without a GPU, and how each is installed."""

import inspect
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from matrix.workspace import HOME, pip

HOST_DEPENDENCIES = ("dllist", "filelock", "numpy", "packaging", "psutil")
TEST_DEPENDENCIES = (
    "expecttest",
    "hypothesis",
    "ml_dtypes",
    "pytest",
    "pytest-xdist",
    "torchao==0.18.*",
    "tqdm",
)


def _edit(path, old, new):
    text = path.read_text()
    if old not in text:
        raise LookupError(f"{path} no longer contains {old!r}")
    path.write_text(text.replace(old, new))


def _without_native_runtime(site):
    """It only runs engines, and is linked against another TensorRT."""
    shutil.rmtree(site / "torch_tensorrt" / "lib")


def _fit_2_11_to_rtx_1_6(site):
    """2.11 was written for RTX 1.4, which builds no Q/DQ network without a GPU."""
    _without_native_runtime(site)
    _edit(site / "torch_tensorrt/_features.py", 'if importlib.util.find_spec("tensorrt.plugin")', "if False")
    interpreter = site / "torch_tensorrt/dynamo/conversion/_TRTInterpreter.py"
    _edit(interpreter, "Optional[trt.IAlgorithmSelector]", "Any")
    _edit(interpreter, "output.dtype = output_dtype.to(trt.DataType, use_default=True)", "pass")


def _switch_2_15_to_rtx(site):
    """2.15 has no RTX wheel. Torch-TensorRT chooses its TensorRT by the name of its own distribution."""
    _without_native_runtime(site)
    (metadata,) = site.glob("torch_tensorrt-*.dist-info/METADATA")
    _edit(metadata, "Name: torch_tensorrt\n", "Name: torch-tensorrt-rtx\n")


@dataclass(frozen=True)
class Stack:
    name: str
    requirements: tuple[str, ...]
    requirement: str
    adapt: Callable[[Path], None]

    def install(self, base_python):
        """Returns the stack's Python. Does nothing if this very recipe was installed before."""
        home = HOME / self.name
        python, stamp = home / "bin" / "python", home / "recipe"
        packages = (*self.requirements, *HOST_DEPENDENCIES, *TEST_DEPENDENCIES)
        version = _ask(base_python, "sys.version_info[:2]")
        recipe = "\n".join([version, self.requirement, *packages, inspect.getsource(self.adapt)])
        if stamp.exists() and stamp.read_text() == recipe:
            return python
        print(f"Installing {self.requirement} into {home}; this downloads several GB.", flush=True)
        if not python.exists() or _ask(python, "sys.version_info[:2]") != version:
            subprocess.run([base_python, "-m", "venv", "--clear", home], check=True)
        pip(python, "install", "--no-compile", *packages)
        site = Path(_ask(python, "sysconfig.get_path('purelib')"))
        for adapted in site.glob("torch_tensorrt*"):
            shutil.rmtree(adapted)
        pip(python, "install", "--no-compile", "--no-deps", self.requirement)
        self.adapt(site)
        stamp.write_text(recipe)
        return python


def _ask(python, expression):
    command = [python, "-c", f"import sys, sysconfig; print({expression})"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def oldest_python():
    """Python 3.10 from the PATH or from pyenv, or else this Python."""
    for candidate in ("python3.10", *Path.home().glob(".pyenv/versions/3.10*/bin/python")):
        try:
            return _ask(candidate, "sys.executable")
        except (OSError, subprocess.CalledProcessError):
            continue
    print("No Python 3.10 was found, so that version goes untested.")
    return sys.executable


OLDEST = Stack(
    "2.11", ("torch==2.11.0", "tensorrt-rtx==1.6.1.120"), "torch-tensorrt-rtx==2.11.0", _fit_2_11_to_rtx_1_6
)
NEWEST = Stack(
    "2.15", ("torch==2.15.0", "tensorrt-rtx==1.7.1.116"), "torch-tensorrt==2.15.0", _switch_2_15_to_rtx
)

PYTHONS = {
    "2.11": lambda: OLDEST.install(oldest_python()),
    "2.14": lambda: sys.executable,  # the development environment, which runs the matrix
    "2.15": lambda: NEWEST.install(sys.executable),
}
