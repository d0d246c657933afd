"""torch, and the modules of `common` that need it, each imported when it is first used.

Importing torch takes seconds, and `show`, `verify` and `cp` need no tensor. The modules that they
share with a save or a restore take these names from here, and use them only inside functions.
"""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["devices", "dist", "tensor_bytes", "torch", "torch_private"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name
        self._module: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        if self._module is None:
            self._module = importlib.import_module(self._name)
        return getattr(self._module, name)


if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

    from shardkeep.common import devices, tensor_bytes, torch_private
else:
    torch = _LazyModule("torch")
    dist = _LazyModule("torch.distributed")
    devices = _LazyModule("shardkeep.common.devices")
    tensor_bytes = _LazyModule("shardkeep.common.tensor_bytes")
    torch_private = _LazyModule("shardkeep.common.torch_private")
