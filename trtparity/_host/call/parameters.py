"""Gives the compiled module's `forward` the parameters of the model's own, with their order and defaults."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from trtparity.graph.parameters import (
    EITHER,
    IN_ORDER,
    KEYWORD_ONLY,
    NO_LITERAL,
    POSITIONAL_ONLY,
    Declared,
    Parameter,
)

Parameters = Sequence[Parameter]
_KEYWORDS = "other_keywords"


def choose(declared: Collection[Declared], layout: Any, needs_order: bool) -> Parameters:
    """Unless just one of the `declared` fits the exported call, a keyword's position is unknown."""
    count = layout.in_spec.child(0).num_children
    by_position, by_keyword = layout.orig_args[:count], layout.orig_args[count:]
    fitting = [each for each in declared if each is None or _fits(each, by_position, by_keyword)]
    named = {each.name: each for each in fitting[0] or ()} if len(fitting) == 1 else {}
    kind = POSITIONAL_ONLY if None in fitting else EITHER
    # The names that export made up for `*args`, and the keywords that went into `**kwargs`, are not declared.
    first = [named.pop(name, Parameter(name, kind=kind)) for name in by_position]
    kind = IN_ORDER if needs_order else KEYWORD_ONLY
    others = [Parameter(name, kind=kind) for name in by_keyword if name not in named]
    return [*first, *named.values(), *others]


def _fits(declared: Parameters, by_position: Sequence[str], by_keyword: Sequence[str]) -> bool:
    positional = (each.name for each in declared if each.kind != KEYWORD_ONLY)
    required = {each.name for each in declared if each.default is None}
    is_in_order = all(name == given for name, given in zip(positional, by_position, strict=False))
    return is_in_order and required <= {*by_position, *by_keyword}


def source_of_forward(parameters: Parameters, exported: Sequence[str], callee: str) -> str:
    """A function of its own, since a parameter such as `device` would hide a name that the graph uses."""
    spelt, tests, follows_a_default = ["self"], [], False
    in_order = [each.name for each in parameters if each.kind == IN_ORDER]
    for name, default, kind in (each for each in parameters if each.kind != IN_ORDER):
        if kind == KEYWORD_ONLY and "*" not in spelt:
            spelt.append("*")
        follows_a_default |= default is not None  # an unpickled module has no `*`, and so needs one for each
        spelt.append(f"{name}={default or NO_LITERAL}" if follows_a_default else name)
        if name not in exported:
            tests.append(f"require_default({name!r}, {default}, {name})")
        elif follows_a_default and default in (None, NO_LITERAL):
            tests.append(f"require_given({name!r}, {name})")
    if count := sum(each.kind == POSITIONAL_ONLY for each in parameters):
        spelt.insert(1 + count, "/")
    if in_order:
        spelt.append(f"**{_KEYWORDS}")
        tests.append(f"require_keywords({in_order!r}, {_KEYWORDS})")
    given = (f"{_KEYWORDS}[{name!r}]" if name in in_order else name for name in exported)
    call = f"return {callee}({', '.join(['self', *given])})"
    return "\n    ".join([f"def forward({', '.join(spelt)}):", *tests, call])
