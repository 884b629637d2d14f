"""A pytest plugin: ends the run with a few lines for a bug report, and fails a run in which no engine ran."""

import platform

import pytest
import torch

import trtparity
from trtparity._host.builder import targets
from trtparity._host.engines import running
from trtparity._host.patching import replaced
from trtparity._host.releases import versions

MOST_FAILURES = 10
_calls = []


def pytest_sessionstart(session):
    target = targets.current()
    obstacle = "there is no CUDA device" if target.device is None else running.obstacle(target)
    if obstacle:
        lines = [*_stack(), f"No test ran, and nothing has passed: {obstacle}."]
        advice = ["Data-centre GPUs need `make test-gpu TENSORRT=standard`."] * (target.device is not None)
        pytest.exit("\n".join(["", *lines, *advice]), returncode=1)


@pytest.fixture(autouse=True, scope="session")
def _counting_engine_calls():
    call = running.Engine.__call__

    def counted(engine, inputs):
        _calls.append(None)
        return call(engine, inputs)

    with replaced(running.Engine, "__call__", counted):
        yield


def pytest_sessionfinish(session):
    session.exitstatus = session.exitstatus or int(not _calls)


def _stack():
    found = {"trtparity": trtparity.__version__, **versions(), "python": platform.python_version()}
    yield ", ".join(f"{name} {version}" for name, version in found.items())
    if torch.cuda.is_available():
        capability = ".".join(map(str, torch.cuda.get_device_capability()))
        yield f"{torch.cuda.get_device_name()}, compute capability {capability}, CUDA {torch.version.cuda}"
    yield platform.platform()


def lines(stats, calls):
    yield from _stack()
    counts = [
        f"{len(stats[kind])} {kind}" for kind in ("passed", "failed", "error", "skipped") if kind in stats
    ]
    yield ", ".join([*counts, f"{calls} calls of engines on the GPU"])
    failures = [*stats.get("failed", ()), *stats.get("error", ())]
    for each in failures[:MOST_FAILURES]:
        message = getattr(getattr(each.longrepr, "reprcrash", None), "message", str(each.longrepr))
        yield f"{each.nodeid}: {' '.join(message.split())}"[:200]
    if len(failures) > MOST_FAILURES:
        yield f"and {len(failures) - MOST_FAILURES} more"


def pytest_unconfigure(config):
    """After pytest's own summary, so that it is the last thing on the screen."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal and terminal.stats:
        terminal.section("paste this into a bug report")
        for line in lines(terminal.stats, len(_calls)):
            terminal.line(line)
