"""Takes lines out of a failing program for as long as it fails in the same way."""

import re
from dataclasses import replace

from tests.random_programs.drawing import eager_results, is_usable
from tests.random_programs.program import NAME, is_exact


def shrink(program, still_fails):
    for smaller in _smaller(program):
        if _can_be_judged(smaller) and still_fails(smaller):
            return shrink(smaller, still_fails)
    return program


def _smaller(program):
    """Each start of the program; then the program with a line's operand in place of its result."""
    lines = program.lines
    for end in range(1, len(lines)):
        yield replace(program, lines=lines[:end]).without_dead_code()
    for at, line in enumerate(lines[:-1]):
        result, operand, *_ = re.findall(NAME, line)
        later = (re.sub(rf"\b{result}\b", operand, each) for each in lines[at + 1 :])
        yield replace(program, lines=(*lines[:at], *later)).without_dead_code()


def _can_be_judged(program):
    if not is_usable(eager_results(program)):
        return False
    starts = (replace(program, lines=program.lines[:end]) for end in range(1, len(program.lines)))
    return all(is_exact(value) for start in starts for value in eager_results(start))
