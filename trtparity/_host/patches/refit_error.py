"""Says why a refit misses a constant that trtparity added. Torch-TensorRT only names the layer."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from trtparity._host.builder.layers import SIGNATURE
from trtparity._host.loading import upstream
from trtparity._host.patching import replaced


def patch() -> AbstractContextManager[None]:
    stock_refit = upstream("dynamo._refit:_refit_single_trt_engine_with_gm")

    def refit(*args: Any, **kwargs: Any) -> None:
        try:
            stock_refit(*args, **kwargs)
        except AssertionError as error:
            if SIGNATURE not in str(error):
                raise
            raise AssertionError(
                "the new weights need other layers than the engine has, for instance because a zero point "
                f"is no longer 0 or exact_rounding changed; compile them instead of refitting ({error})"
            ) from error

    return replaced(upstream("dynamo._refit"), "_refit_single_trt_engine_with_gm", refit)
