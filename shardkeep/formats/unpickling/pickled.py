"""What a pickle says about an object whose class is not on the allow-list. Nothing of it is run."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "pathlib._local": "pathlib",
    "numpy._core.multiarray": "numpy.core.multiarray",
    "numpy._core.numeric": "numpy.core.numeric",
}
"""Modules that some releases of Python or NumPy call by another name."""

UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
"""What converting a `Pickled` raises if it has an unexpected form. Only that object is refused."""


def require(condition: object) -> None:
    """Refuse the object that is being converted, unless the condition holds."""
    if not condition:
        raise ValueError


class Made(enum.Enum):
    """How the pickle would make the object."""

    NAMED = "It is a class or a function itself."
    CALLED = "It is the result of a call."
    NEW = "It is an instance whose `__init__` is not called."
    TENSOR = "It is a tensor of a subclass. Its one argument is the tensor underneath."


class Pickled:
    """The parts of a `__reduce__` value: a name, arguments, state, list items and dict items."""

    __slots__ = ("args", "items", "made", "maker", "module", "name", "pairs", "qualname", "state")

    def __init__(self, module: str, qualname: str) -> None:
        self.module = _RENAMED_MODULES.get(module, module)
        self.qualname = qualname
        self.name = f"{self.module}.{qualname}"
        self.made = Made.NAMED
        self.args: Any = ()
        self.maker: Pickled | None = None
        """The object that was called, if that was itself the result of a call."""
        self.state: Any = None
        self.items: list[Any] | None = None
        self.pairs: list[tuple[Any, Any]] | None = None

    def applied(self, made: Made, args: Any) -> Pickled:
        """The result of calling or instantiating this one. The name, maybe long, is not copied."""
        result = object.__new__(Pickled)
        result.module, result.qualname, result.name = self.module, self.qualname, self.name
        result.made, result.args = made, args if type(args) is tuple else (args,)
        result.maker = None if self.made is Made.NAMED else self
        result.state = result.items = result.pairs = None
        return result

    def append(self, item: Any) -> None:
        """The APPEND instruction calls this, and APPENDS calls `extend`."""
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        self.items = self.items or []
        self.items.extend(items)

    def __repr__(self) -> str:
        return f"<{self.name}>"
