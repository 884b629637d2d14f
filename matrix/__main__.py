"""python -m matrix [source] [2.11] [2.14] [2.15] [-- PYTEST_ARGUMENTS]"""

import os
import subprocess
import sys

from matrix import host_check, tensorrt_check
from matrix.stacks import PYTHONS
from matrix.workspace import ROOT

OP_TESTS = [
    f"tests/{each}"
    for each in ("scans", "quantize", "weights", "kernels", "plugin", "targets", "conformance")
] + ["tests/call", "tests/decoding", "tests/shipping"]
PLUGINS = ("-p", "no:cacheprovider", "-p", "tests.documented_types")


def check_sources():
    for version in host_check.RELEASES:
        yield f"names and signatures of Torch-TensorRT {version}", _none(host_check.problems_with(version))
    yield "names of TensorRT 10.3", _none(tensorrt_check.problems())


def _none(problems):
    for problem in problems:
        print(problem)
    return not problems


def run_op_tests(stack, arguments):
    python = PYTHONS[stack]()
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    versions = "import sys; from trtparity._host.releases import versions; print(versions(), sys.version)"
    for command in (["-c", versions], ["-m", "pytest", "-q", *PLUGINS, *arguments]):
        if subprocess.run([python, *command], cwd=ROOT, env=environment).returncode:
            return False
    return True


def main(arguments):
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parts = arguments[:split] or ["source", *PYTHONS]
    if unknown := set(parts) - {"source", *PYTHONS}:
        sys.exit(f"The matrix has no {', '.join(sorted(unknown))}. Usage: {__doc__}")
    results = list(check_sources()) if "source" in parts else []
    for stack in (each for each in parts if each != "source"):
        passed = run_op_tests(stack, arguments[split + 1 :] or ["-n", "2", *OP_TESTS])
        results.append((f"op tests on Torch-TensorRT {stack}", passed))
    for name, passed in results:
        print(f"{'passed' if passed else 'FAILED'}  {name}")
    return 0 if all(passed for _, passed in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
