"""The command line."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

from tests.quantize.sources import qdq
from trtparity.cli import main


class Model(torch.nn.Module):
    def forward(self, counts, *, x):
        return counts.cumsum(0, dtype=torch.int8), qdq(x, 0.1).relu().sin().cos()


COUNTS, X = torch.tensor([100, 100, 1], dtype=torch.int32), torch.tensor([0.5, -1.0])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "my model.pt2"
    shapes = {"counts": {0: torch.export.Dim("n", max=6)}, "x": None}
    torch.export.save(torch.export.export(Model(), (COUNTS,), {"x": X}, dynamic_shapes=shapes), path)
    return path


def test_as_a_program_it_prints_only_json(saved):
    command = [sys.executable, "-m", "trtparity", "check", saved, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["engines"] == 1
    starts = (line for line in done.stderr.splitlines() if ": " not in line)  # the others are of long stages
    stages = [line.removeprefix("[trtparity] ").split()[0] for line in starts]
    assert stages[:6] == ["loading", "loading", "running", "exporting", "compiling", "comparing"]


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        ([], 0, "OK"),
        (["--sizes", "given"], 0, "at 1 size"),
        (["--exact-rounding"], 0, "exact_rounding is on"),
        (["--min-block-size", "99"], 1, "no engine"),
        (["--set", "min_block_size=99"], 1, "no engine"),
        (["--torch-executed-ops", "aten.cumsum.default"], 0, "torch_executed_ops"),
        (["--stock", "--min-block-size", "1"], 1, "no converter"),
    ],
)
def test_flags(run, saved, flags, status, text):
    got, out, _ = run("check", saved, *flags)
    assert got == status
    assert text in out


@pytest.mark.parametrize(
    "save",
    [
        lambda path, counts: torch.save((counts, X), path),
        lambda path, counts: torch.save(((counts,), {"x": X}), path),
        lambda path, counts: torch.save({"x": X, "counts": counts}, path),
        lambda path, counts: np.savez(path, counts=counts, x=X),
        lambda path, counts: np.savez(path, counts.numpy().astype(">i4"), X),
    ],
)
def test_inputs(run, saved, tmp_path, save):
    save(tmp_path / "inputs.npz", torch.arange(5, dtype=torch.int32))
    status, out, _ = run("check", saved, "--inputs", tmp_path / "inputs.npz", "--json")
    assert (status, json.loads(out)["runs"][0]["input_shapes"]) == (0, [[5], [2]])


def assert_one_line(result, cause):
    status, out, error = result
    (line,) = (each for each in error.splitlines() if not each.startswith("[trtparity] "))
    assert (status, out) == (2, "")
    assert cause in line


def flip_a_byte(data):
    at = data.index(b"cumsum")
    return data[:at] + b"X" + data[at + 1 :]


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, good: None, "No such file"),
        (lambda path, good: path.mkdir(), "Is a directory"),
        (lambda path, good: path.touch(), "is empty"),
        (lambda path, good: path.write_bytes(good[: len(good) // 2]), "truncated"),
        (lambda path, good: path.write_bytes(flip_a_byte(good)), "damaged"),
        (lambda path, good: path.write_bytes(good.replace(b"PK\1\2", b"PK\1\0")), "damaged"),
        (lambda path, good: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (lambda path, good: path.write_text("hello"), "not a .pt2"),
        (lambda path, good: torch.save({"weight": X}, path), "written by torch.save"),
        (lambda path, good: torch.jit.trace(torch.nn.ReLU(), X).save(str(path)), "TorchScript"),
    ],
)
def test_unusable_models(run, saved, tmp_path, write, cause):
    write(tmp_path / "model.pt2", saved.read_bytes())
    assert_one_line(run("check", tmp_path / "model.pt2"), cause)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (COUNTS, "the model takes counts, x"),
        ({"count": COUNTS, "x": X}, "the model takes counts, x"),
        ((COUNTS.long(), X), "input counts is torch.int64"),
        ((COUNTS, X[:1]), "input x is torch.float32 (1,)"),
        ((COUNTS.repeat(3), X), "<= 6"),
        ((COUNTS, X.to("meta")), "meta device"),
        (Model(), "no plain tensors"),
    ],
)
def test_inputs_that_do_not_fit(run, saved, tmp_path, inputs, cause):
    torch.save(inputs, tmp_path / "inputs.pt")
    assert_one_line(run("check", saved, "--inputs", tmp_path / "inputs.pt"), cause)


def test_other_unusable_input(run, saved, tmp_path):
    assert_one_line(run("check", saved, "--set", "min_blocksize=1"), "did you mean")
    assert_one_line(run("check", saved, "--import", "no_such_module"), "cannot import no_such_module")
    assert_one_line(run("check", saved, "--torch-executed-ops", "aten.cumsun.default"), "aten.cumsum.default")
    assert_one_line(run("check", saved, "--torch-executed-ops", "aten.cumsum"), "aten.cumsum.default")
    assert_one_line(run("check", saved, "--html", tmp_path / "no" / "page.html"), "No such file")
    assert_one_line(run("check", saved, "--html", saved), "would overwrite")
    assert_one_line(run("check", tmp_path / "\x1b[2J.pt2"), r"\x1b[2J")
    program = torch.export.load(saved)
    program.example_inputs = None
    torch.export.save(program, tmp_path / "bare.pt2")
    assert_one_line(run("check", tmp_path / "bare.pt2"), "pass --inputs")


def test_more_inputs_and_a_page(run, saved, tmp_path):
    page, flags = tmp_path / "page.html", []
    for length in (5, 4):
        torch.save((torch.arange(length, dtype=torch.int32), X), tmp_path / f"{length}.pt")
        flags += ["--inputs", tmp_path / f"{length}.pt"]
    status, out, _ = run("check", saved, *flags, "--html", page, "--json")
    assert (status, [each["input_shapes"][0] for each in json.loads(out)["runs"][:2]]) == (0, [[5], [4]])
    written = page.read_text("utf-8")
    assert "OK: matches" in written
    assert_one_line(run("check", saved, "--html", page, "--set", "typo=1"), "typo")
    assert (page.read_text("utf-8"), len(list(tmp_path.iterdir()))) == (written, 3)


def test_a_dtype_is_set_by_its_name_and_an_empty_weight_is_refused(run, tmp_path):
    whole, emptied = tmp_path / "whole.pt2", tmp_path / "emptied.pt2"
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (X[None],)), whole)
    flags = ["--min-block-size", "1", "--set", "enable_autocast=true", "--set"]
    status, out, _ = run("check", whole, *flags, 'autocast_low_precision_type="float16"')
    assert (status, "float16 x float16" in out) == (0, True)
    assert_one_line(run("check", whole, *flags, "autocast_low_precision_type=fp61"), "names no dtype")
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(emptied, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, b"" if name.endswith("weight_0") else source.read(name))
    assert_one_line(run("check", emptied), "no values for weight")


def test_an_unknown_gpu_is_refused_before_torch_tensorrt_loads(saved):
    code = "import sys, trtparity.cli as c; print(c.main(sys.argv[1:]), 'torch_tensorrt' in sys.modules)"
    command = [sys.executable, "-c", code, "check", saved, "--gpu", "9.0"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, "no target '9.0'" in done.stderr) == ("2 False\n", True)


def test_help_warns_about_code_in_files(capfd):
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    assert "can run code" in " ".join(capfd.readouterr().out.split())


def test_info(run):
    status, out, _ = run("info", "--json")
    facts = json.loads(out)
    assert (status, facts["torch"], facts["capabilities"]["cumulative"]) == (0, torch.__version__, True)
    assert "cumulative: yes" in run("info")[1]
