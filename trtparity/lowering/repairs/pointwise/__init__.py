"""Pointwise ops. One op can have repairs in several of these modules, so their order is fixed here.

A later module's repairs are tried first. So integers that need a formula of their own get it, then any op's
operands are promoted, and the repairs of floats see promoted operands.
"""

from importlib import import_module

for _name in ("bitwise", "functions", "half_precision", "float_division", "promotion", "integers"):
    import_module(f"{__name__}.{_name}")
