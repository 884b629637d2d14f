"""The manual's code runs, its links lead somewhere, and its generated page is current."""

import copy
import re
from pathlib import Path

import pytest
import torch

import trtparity
from docs import support_table
from trtparity import plugin, registry
from trtparity.reference.registry import FUNCTIONS

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
OUTPUT = re.compile(r"^print\(.*\n```\n\n```text\n([^`]*)^```", re.MULTILINE)
WITH_CODE = [each for each in PAGES if CODE.search(each.read_text()) and each.name != "recipes.md"]
"""tests/recipes runs that page."""


@pytest.fixture
def own_registries(monkeypatch):
    plugin.load_extensions()
    for table in ("converters", "rules"):
        monkeypatch.setattr(registry, table, copy.copy(getattr(registry, table)))
    functions = dict(FUNCTIONS)
    yield
    trtparity.disable()
    FUNCTIONS.clear()
    FUNCTIONS.update(functions)


@pytest.mark.usefixtures("own_registries")
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda p: p.name)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    """A page may take `model`, `x` and `batches` as given. The tests that it defines run too.

    A text block right after a block of code holds lines that it prints. Only the builder's figures may vary.
    """
    monkeypatch.chdir(tmp_path)
    layers = (layer for _ in range(3) for layer in (torch.nn.Linear(64, 64), torch.nn.ReLU()))
    x = torch.randn(4, 64)
    names = {"__name__": "page", "model": torch.nn.Sequential(*layers).eval(), "x": x, "batches": [x]}
    with trtparity.testing.without_gpu():
        for code in CODE.findall(page.read_text()):
            exec(compile(code, str(page), "exec"), names)
        for test in [value for name, value in names.items() if name.startswith("test_")]:
            test()
    shown = {line for block in OUTPUT.findall(page.read_text()) for line in block.splitlines()}
    shown = {line for line in shown if not line.startswith(("  ...", "  engines:", "  plan:"))}
    assert shown <= set(capsys.readouterr().out.splitlines())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", CODE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_each_patch_is_listed():
    patches = {path.stem for path in ROOT.glob("trtparity/_host/patches/[a-z]*.py")}
    section = (ROOT / "docs/architecture.md").read_text().partition("## Patches")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == patches


def support_cells(heading):
    """The table under that heading of the support page, by row and column."""
    section = support_table.PAGE.read_text().partition(f"# {heading}\n")[2].partition("\n#")[0]
    header, _, *rows = (line.split(" | ") for line in re.findall(r"^\| (.*) \|$", section, re.MULTILINE))
    return {(row[0], name.strip("`")): cell for row in rows for name, cell in zip(header, row, strict=True)}


STALE = "run python -m docs.support_table"


def test_the_support_table_has_every_frontend_and_model_dtype():
    for part in (support_table.frontends(), support_table.model_dtypes()):
        assert part in support_table.PAGE.read_text(), STALE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.uint8, torch.int16], ids=str)
def test_a_row_of_scans_in_the_support_table_is_current(dtype):
    cells = support_cells("Scans, by input dtype")
    for op, (outcome, reason) in support_table.scan_row("12.0", dtype).items():
        assert cells[support_table.name_of(dtype), op].startswith(outcome), STALE
        assert reason in support_table.PAGE.read_text(), STALE


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("gpu", "dtype"),
    [("7.5", torch.float16), ("8.6", torch.bfloat16), ("8.9", torch.float16), ("12.0", torch.float32)],
    ids=str,
)
def test_every_format_gives_the_engine_that_the_support_table_says(gpu, dtype):
    for key, outcome in support_table.column(gpu, dtype).items():
        use, _, format = key.partition("_")
        cells = support_cells(list(support_table.USES)[int(use)])
        assert outcome in cells[format, gpu].split(" or "), (key, STALE)
