"""Checks each name and signature that trtparity takes from Torch-TensorRT against a release's source."""

import ast
import functools

from matrix.host_uses import PASSED_IN, host_uses, our_modules
from matrix.wheel_source import WheelSource, signature_of

RELEASES = ("2.8.0", "2.9.0", "2.10.0", "2.11.0", "2.12.1", "2.13.0", "2.14.0", "2.15.0")
FROM_PYTORCH = {"dynamo.lowering.passes.constant_folding:_TorchTensorRTConstantFolder.run_node"}
"""Inherited, and so not in Torch-TensorRT's own source."""

_source = functools.cache(WheelSource)


@functools.cache
def _uses():
    members = (
        (name, owner)
        for version in RELEASES
        for owner in PASSED_IN
        for name in _source(version).members(owner)
    )
    return host_uses(dict(members))


def problems_with(version):
    source = _source(version)
    release = tuple(map(int, version.split(".")[:2]))
    uses = (use for use in _uses() if use.since <= release < use.before)
    problems = {f"{use.where}: {use.path} {why}" for use in uses for why in _misfits(source, use)}
    return sorted(problems | {f"no lowering pass {name}" for name in _missing_passes(source)})


def _misfits(source, use):
    definition = source.find(use.path)
    if definition is None:
        yield from () if use.path in FROM_PYTORCH else ["does not exist"]
        return
    if not isinstance(definition, ast.FunctionDef | ast.ClassDef):
        return
    is_method = "." in use.path.partition(":")[2] and not any(
        ast.unparse(each) == "staticmethod" for each in definition.decorator_list
    )
    if use.call:
        bound = is_method and isinstance(use.call.func, ast.Attribute)
        if error := _binding_error(definition, use.call, bound):
            yield f"does not take our arguments: {error}"
    if use.replacement:
        for call in source.calls_of(definition.name):
            # Other classes have methods of the same name; their calls do not fit the original either.
            bound = is_method and isinstance(call.func, ast.Attribute)
            error = _binding_error(use.replacement, call, bound)
            if error and not _binding_error(definition, call, bound) and _is_own(call, is_method):
                yield f"is called in a way that our replacement does not take: {error}"


def _is_own(call, is_method):
    return not is_method or ast.unparse(call.func).startswith("self.")


def _binding_error(definition, call, bound):
    plain = [each for each in call.args if not isinstance(each, ast.Starred)]
    named = {each.arg: each for each in call.keywords if each.arg}
    signature = signature_of(definition)
    is_open = len(plain) < len(call.args) or len(named) < len(call.keywords)
    try:
        (signature.bind_partial if is_open else signature.bind)(*[None] * bound, *plain, **named)
    except TypeError as error:
        return str(error)
    return None


def _missing_passes(source):
    passes = source.find("dynamo.lowering.passes._aten_lowering_pass:post_lowering_pass_list")
    present = {ast.unparse(each) for each in passes.value.elts} if passes else set()
    return {
        keyword.value.value
        for _, tree in our_modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("lowering_with")
        for keyword in node.keywords
        if keyword.arg == "before" and keyword.value.value not in present
    }
