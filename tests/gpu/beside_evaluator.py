"""A pytest plugin: whenever a test's `check` runs engines, they are also compared with the evaluator."""

import pytest

from trtparity._host.patching import replaced
from trtparity.checking import trials
from trtparity.checking.verdict.compare import TOLERANCES, compare_values, distance, precision_of
from trtparity.checking.verdict.spread import MOST_SPREADS


def disagreements(compiled, inputs, from_engines, eager, spread):
    """A difference is excused as far as the evaluator's own distance from eager, or eager's `spread`."""
    evaluated = compiled.run(inputs).outputs
    for index, (got, wanted, exact) in enumerate(zip(from_engines, evaluated, eager, strict=True)):
        allowed = MOST_SPREADS * max(spread, distance(wanted, exact))
        excused = distance(got, wanted) <= max(allowed, TOLERANCES.get(precision_of(wanted), 0))
        if not excused and (difference := compare_values(f"output {index}", got, wanted)):
            yield difference


@pytest.fixture(autouse=True, scope="session")
def _engines_beside_the_evaluator():
    judge_by_eager = trials.judge

    def judge(compiled, inputs, got, wanted, **options):
        verdict = judge_by_eager(compiled, inputs, got, wanted, **options)
        if compiled.runs_engines and not verdict.differences and not got.state:
            outputs, spread = got.outputs, verdict.spread or 0.0
            if found := list(disagreements(compiled, inputs, outputs, wanted.outputs, spread)):
                pytest.fail(f"the engines differ from the evaluator: {found}")
        return verdict

    with replaced(trials, "judge", judge):
        yield
