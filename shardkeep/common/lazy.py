"""torch, and the modules of `common` that need it, each imported when it is first used.

Importing torch takes seconds, and `show`, `verify` and `cp` need no tensor. The modules that they
share with a save or a restore take these names from here, and use them only inside functions.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["devices", "dist", "tensor_bytes", "torch", "torch_private"]


class _ImportedModule:
    """Shares a module's `__dict__`, so that an attribute costs no more than the module's own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[self.__name__], name)


class _LazyModule:
    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattribute__(self, name: str) -> Any:
        module = importlib.import_module(object.__getattribute__(self, "__name__"))
        self.__dict__, self.__class__ = vars(module), _ImportedModule  # type: ignore[assignment]
        return getattr(module, name)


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
