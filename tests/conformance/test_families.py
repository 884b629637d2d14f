"""The order in which an op's repairs are tried does not depend on the order of imports."""

import pkgutil
import runpy
from collections import defaultdict

import pytest
import torch

from trtparity import plugin
from trtparity.lowering import repairs


def overloads(op):
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_one_family_registers_all_repairs_of_an_op(monkeypatch):
    plugin.load_extensions()
    homes = defaultdict(set)
    for module in pkgutil.walk_packages(repairs.__path__, f"{repairs.__name__}."):
        # The modules of this package load in a fixed order.
        home = "pointwise" if ".pointwise." in module.name else module.name

        def note(*ops, home=home, scope=None, **_):
            for op in (each for given in ops for each in overloads(given)):
                homes[op].add(home)
                # The repairs of all pointwise ops see only nodes that have a converter.
                if torch.Tag.pointwise in getattr(op, "tags", ()) and scope != "unconverted":
                    homes[torch.Tag.pointwise].add(home)
            return lambda function: function

        for name in (
            "registry.repair",
            "registry.node_repair",
            "registry.rule",
            "lowering.repairs.shared.formula",
        ):
            monkeypatch.setattr(f"trtparity.{name}", note)
        if not module.ispkg:
            runpy.run_module(module.name)
    assert homes[torch.ops.aten.argmax.default] == {f"{repairs.__name__}.reductions"}
    assert {op: found for op, found in homes.items() if len(found) > 1} == {}
