"""The base of the dispatch modes under which a user's own model runs."""

from __future__ import annotations

from torch.utils._python_dispatch import TorchDispatchMode


class EagerMode(TorchDispatchMode):
    """The model may call `torch.compile`, and ops such as `torch.cond`. The mode does not see inside."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True
