"""`trtparity check`, `trtparity build` and `trtparity info`."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import platform
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from trtparity import progress
from trtparity._host.builder import targets
from trtparity._host.silence import STDERR, STDOUT, diverted
from trtparity._version import __version__
from trtparity.checking import check
from trtparity.checking.inputs.subject import InputError, first_line
from trtparity.cli import files
from trtparity.report.text import printable
from trtparity.shipping import BuildError, save
from trtparity.storage.atomic import replacing

OK, NOT_OK, UNUSABLE = range(3)
INTERRUPTED = 130


def _split(values: Sequence[str]) -> list[str]:
    """The items of a flag that may be repeated, or list them with commas."""
    return [item for value in values for item in map(str.strip, value.split(",")) if item]


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} has no value; write NAME=VALUE")
    try:
        parsed = json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        parsed = value
    return name.replace("-", "_"), parsed


def _profile(text: str) -> dict[str, Any]:
    """Also takes JSON in the form of one of `check`'s `profiles`."""
    try:
        if text.lstrip().startswith("{"):
            return dict(json.loads(text))
        profile = {}
        for name, ends in (map(str.strip, each.split("=")) for each in _split([text]) or [""]):
            if name in profile:
                raise argparse.ArgumentTypeError(
                    f"{text!r} names {name} twice; repeat the flag for another profile"
                )
            profile[name] = [[int(x) for x in shape.lower().split("x")] for shape in ends.split(":")]
        return profile
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a profile; write it as in ids=1x2:1x64:1x512"
        ) from None


def _with_dtypes(name: str, value: Any) -> Any:
    """JSON has no dtypes, so a setting that takes them is given their names."""
    if not re.search("(_type|_precisions?)$", name) or not isinstance(value, str | list):
        return value
    if isinstance(value, list):
        return {_with_dtypes(name.removesuffix("s"), str(each)) for each in value}
    if not isinstance(dtype := getattr(torch, value.removeprefix("torch."), None), torch.dtype):
        raise InputError(f"{name} is {value!r}, which names no dtype; write one such as float16 or bfloat16")
    return {dtype} if name.endswith("s") else dtype


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trtparity", description="Checks TensorRT engines against eager PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"trtparity {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    info = commands.add_parser("info", help="print versions and probed capabilities, for bug reports")
    check = commands.add_parser(
        "check",
        help="compile a saved program and compare it with eager",
        description="Compiles a program saved with torch.export.save, and compares it with eager PyTorch. "
        "A .pt2 file can run code when it is loaded: check only files that you trust.",
        epilog="Exit status: 0 if it matches; 1 if it differs, fails or has no engine; 2 for bad input.",
    )
    build = commands.add_parser(
        "build",
        help="check a saved program and write its engines",
        description="Checks a program saved with torch.export.save, and writes the engines that passed. "
        "A .pt2 file can run code when it is loaded: use only files that you trust.",
        epilog="Exit status: 0 if the file was written; 1 if the model fails its check or cannot be shipped "
        "in that form; 2 for bad input. With 1 or 2, an existing file stays as it was.",
    )
    build.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="a .pt2 gives a program for trtparity.load; any other suffix gives the serialized engine",
    )
    build.add_argument(
        "--no-check",
        dest="check",
        action="store_false",
        help="compare nothing with eager, for a model that is too large to run here",
    )
    for command in (info, check, build):
        command.add_argument(
            "--gpu",
            action="append",
            metavar="CAPABILITY",
            help="the compute capability to build for, such as 8.6; repeat it for several; "
            "default: the device's, else 12.0",
        )
        command.add_argument("--json", action="store_true", help="print JSON")
        command.add_argument("--verbose", action="store_true", help="show what PyTorch and TensorRT print")
    _add_check_arguments(check, min_block_size=5)
    _add_check_arguments(build, min_block_size=1)
    return parser


def _add_check_arguments(command: argparse.ArgumentParser, min_block_size: int) -> None:
    add = command.add_argument
    add("model", type=Path, metavar="MODEL.pt2")
    add(
        "--inputs",
        type=Path,
        action="append",
        metavar="FILE",
        help="from torch.save, or .npy or .npz; repeat it for more sizes; default: the saved examples",
    )
    add("--html", metavar="FILE", help="also write the report as one self-contained page")
    add(
        "--sizes",
        choices=("all", "given"),
        default="all",
        help="whether to try sizes besides those of the inputs",
    )
    add(
        "--profile",
        dest="profiles",
        type=_profile,
        action="append",
        metavar="NAME=SMALLEST:USUAL:LARGEST[,...]",
        help="an optimization profile, as in ids=1x2:1x64:1x512; repeat it for another",
    )
    add(
        "--output-names",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="default: output0, output1 and so on",
    )
    add(
        "--against-float",
        action="store_true",
        help="also build the model without quantization, and compare the plans",
    )
    add("--stock", action="store_true", help="check Torch-TensorRT alone, with trtparity off")
    add("--exact-rounding", action="store_true", help="quantize exactly as eager does, even at rounding ties")
    add(
        "--prefer",
        choices=("auto", "size", "speed"),
        help="where no kernel reads a quantized weight: store it as floats unless that adds more than 2 GB "
        "(auto, the default), expand it on every call (size), or always store floats (speed)",
    )
    add(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module first, for custom ops and converters",
    )

    add = command.add_argument_group(
        "compile settings", "Those of torch_tensorrt.dynamo.compile."
    ).add_argument
    add(
        "--min-block-size",
        type=int,
        metavar="N",
        help=f"the fewest nodes in an engine; default: {min_block_size}",
    )
    add("--optimization-level", type=int, metavar="N")
    add(
        "--torch-executed-ops",
        action="append",
        metavar="OP",
        help="such as aten.cumsum.default; may be repeated",
    )
    for flag in (
        "--truncate-double",
        "--require-full-compilation",
        "--decompose-attention",
        "--use-fp32-acc",
    ):
        add(flag, action="store_true", default=None)
    add(
        "--set",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other setting; VALUE is JSON",
    )


def _settings(options: argparse.Namespace) -> dict[str, Any]:
    names = ("min_block_size", "optimization_level", "truncate_double", "require_full_compilation")
    settings = {name: getattr(options, name) for name in (*names, "decompose_attention", "use_fp32_acc")}
    if options.torch_executed_ops:
        ops = _split(options.torch_executed_ops)
        settings["torch_executed_ops"] = {f"torch.ops.{op.removeprefix('torch.ops.')}" for op in ops}
    given = {name: _with_dtypes(name, value) for name, value in options.set}
    return {name: value for name, value in settings.items() if value is not None} | given


def _check(options: argparse.Namespace) -> tuple[str, int]:
    targets.refuse_unknown(options.gpu)
    sys.path.append("")  # the installed script does not look in the current folder
    for module in _split(options.imports):
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"cannot import {module}: {first_line(error)}") from error
    settings = _settings(options)
    progress.stage("loading the program")
    program = files.load_program(options.model)
    (args, kwargs), *more = (files.load_inputs(program, each) for each in options.inputs or [None])
    options.output_names = options.output_names and _split(options.output_names)
    flags = {
        name: getattr(options, name)
        for name in (
            "stock",
            "exact_rounding",
            "prefer",
            "gpu",
            "sizes",
            "verbose",
            "profiles",
            "output_names",
            "against_float",
        )
    }
    arguments = {"kwargs": kwargs, "more_inputs": more, **flags, **settings}
    output = getattr(options, "output", None)
    if output == "":
        raise InputError("-o is empty; name a file, such as compiled.pt2")
    _refuse_overwriting({"--html": options.html, "-o": output}, [options.model, *(options.inputs or ())])
    # It is opened first, so that a bad path is refused before a long check.
    with replacing(options.html) if options.html else nullcontext() as page:
        try:
            if output:
                report = save(program, args, output, check=options.check, **arguments)
            else:
                report = check(program, args, **arguments)
        except BuildError as error:
            report = error.report
        if report.runs and not options.inputs and files.has_blank_examples(program):
            report.notes.append(
                "the program's example inputs are all zeros, so its float inputs were drawn from 0 to 1; "
                "pass --inputs to check it on real data"
            )
        if page:
            page.write(report.to_html().encode())
    written = f"\nWrote {printable(output)}" if output and report.ok else ""
    return report.to_json() if options.json else f"{report}{written}", OK if report.ok else NOT_OK


def _refuse_overwriting(outputs: dict[str, str | None], inputs: list[Path]) -> None:
    given = {flag: Path(path) for flag, path in outputs.items() if path}
    for flag, path in given.items():
        if path.exists() and any(map(path.samefile, inputs)):
            raise InputError(f"{flag} would overwrite {path}, which is an input; name another file")
    if len(set(map(os.path.realpath, given.values()))) < len(given):
        raise InputError(f"{' and '.join(given)} name the same file; name two")


def _info(options: argparse.Namespace) -> tuple[str, int]:
    from importlib import metadata

    from trtparity._host.builder import capabilities
    from trtparity._host.loading import HostError
    from trtparity._host.releases import versions

    targets.refuse_unknown(options.gpu)
    facts: dict[str, Any] = {"trtparity": __version__, "python": platform.python_version()}
    facts |= {"platform": platform.platform(), "torch": str(torch.__version__)}
    facts["gpu"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    for library in ("torchao", "nvidia-modelopt"):
        for found in metadata.distributions(name=library):
            facts[library] = found.version
    try:
        facts |= versions()
        with targets.building_for(options.gpu):
            facts["target"] = str(targets.current())
            facts["capabilities"] = capabilities.probe_all()
    except HostError as error:  # a bug report needs the rest all the more
        facts["problem"] = str(error)
    if options.json:
        return json.dumps(facts, indent=2), OK
    probed = [f"  {name}: {'yes' if has else 'no'}" for name, has in facts.pop("capabilities", {}).items()]
    lines = [f"{name}: {value}" for name, value in facts.items()]
    if probed:
        lines += ["capabilities:", *probed]
    return "\n".join(lines), OK


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    options.gpu = options.gpu and _split(options.gpu)
    try:
        with ExitStack() as stack:
            stack.enter_context(
                progress.shown_on(stack.enter_context(open(os.dup(STDERR), "w")), always=True)
            )
            if not options.verbose:
                stack.enter_context(diverted(STDERR))
            stack.enter_context(diverted(STDOUT, to=STDERR))
            text, status = _info(options) if options.command == "info" else _check(options)
    except KeyboardInterrupt:
        print("trtparity: interrupted", file=sys.stderr)
        return INTERRUPTED
    except MemoryError:
        print("trtparity: this machine ran out of memory", file=sys.stderr)
        return UNUSABLE
    except (ImportError, OSError, TypeError, ValueError) as error:
        if options.verbose:
            sys.excepthook(type(error), error, error.__traceback__)
        print(f"trtparity: {printable(' '.join(str(error).split()))}", file=sys.stderr)
        return UNUSABLE
    print(text)
    return status
