"""Which library an object comes from. By name, so that no library is imported."""

from __future__ import annotations


def is_from(value: object, package: str, *class_names: str) -> bool:
    """Whether its class, or a base of it, is the package's; and one of those named, if any are."""
    return any(
        f"{each.__module__}.".startswith(f"{package}.") and (not class_names or each.__name__ in class_names)
        for each in type(value).__mro__
    )


def forward_owner(module: object) -> type:
    """The class that defines the module's `forward`."""
    return next(each for each in type(module).__mro__ if "forward" in vars(each))
