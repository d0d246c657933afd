"""What a pickle says of an object whose class is not on the allow-list. Nothing of it is run."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

_MOVED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}
"""Modules that some releases of Python or NumPy call by another name."""


class Made(enum.Enum):
    NAMED = "It is a class or a function itself."
    CALLED = "It is the result of a call."
    NEW = "It is an instance whose `__init__` is not called."
    TENSOR = "It is a tensor of a subclass. Its one argument is the tensor underneath."


class Pickled:
    __slots__ = ("args", "items", "made", "maker", "module", "name", "pairs", "qualname", "state")

    def __init__(self, module: str, qualname: str, made: Made = Made.NAMED, args: Any = ()) -> None:
        self.module, self.qualname = _MOVED.get(module, module), qualname
        self.name = f"{self.module}.{qualname}"
        self.made, self.args = made, args
        self.maker: Pickled | None = None
        """What was called, if it was not simply named."""
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: list[tuple[Any, Any]] | None = None

    def making(self, made: Made, args: Any) -> Pickled:
        """What calling or instantiating this one gives. It shares the name, however long."""
        result = object.__new__(Pickled)
        result.module, result.qualname, result.name = self.module, self.qualname, self.name
        result.made, result.args = made, args if type(args) is tuple else (args,)
        result.maker = None if self.made is Made.NAMED else self
        result.state = result.items = result.pairs = None
        return result

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        self.items = self.items or []
        self.items.extend(items)

    def __repr__(self) -> str:
        return f"<{self.name}>"
