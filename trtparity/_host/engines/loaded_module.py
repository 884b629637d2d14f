"""Torch-TensorRT's engine module, held to one GPU. Importing this file imports Torch-TensorRT."""

from __future__ import annotations

from typing import Any

import torch

from trtparity._host.loading import upstream

_HostModule: Any = upstream("dynamo.runtime._TorchTensorRTModule:TorchTensorRTModule")


class LoadedEngine(_HostModule):  # type: ignore[misc]
    """The runtime makes an engine's context when it first needs it, and runs it, on the current GPU."""

    def setup_engine(self) -> None:
        with torch.cuda.device(self.target_device):
            super().setup_engine()

    def set_optimization_profile(self, profile: Any) -> None:
        with torch.cuda.device(self.target_device):
            super().set_optimization_profile(profile)

    def restore_optimization_profile_state(self, state: Any) -> None:
        with torch.cuda.device(self.target_device):
            super().restore_optimization_profile_state(state)

    def set_device_memory_budget(self, budget_bytes: int) -> Any:
        with torch.cuda.device(self.target_device):
            return super().set_device_memory_budget(budget_bytes)

    def enable_profiling(self, *args: Any, **kwargs: Any) -> None:
        with torch.cuda.device(self.target_device):
            super().enable_profiling(*args, **kwargs)

    def forward(self, *inputs: Any) -> Any:
        for each in inputs:  # the runtime would bind another GPU's address
            if isinstance(each, torch.Tensor) and each.is_cuda and each.device != self.target_device:
                raise RuntimeError(
                    f"an input is on {each.device}, but the program was loaded on {self.target_device}; "
                    "move it there, or pass that device to trtparity.load"
                )
        with torch.cuda.device(self.target_device):
            return super().forward(*inputs)
