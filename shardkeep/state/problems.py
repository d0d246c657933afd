"""Internal errors for a value that cannot be stored or rebuilt, and their public forms.

A failure to rebuild is reported as corruption only if the stored bytes are at fault.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from shardkeep.errors import CheckpointError, CorruptCheckpointError, UnsupportedStateError

T = TypeVar("T")

FREE_MEMORY = "Free some memory, or use a larger host."
MALFORMED = (
    ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, SyntaxError
)  # fmt: skip
"""What building a value from intact but meaningless bytes may raise."""


class Refusal(Exception):
    """A value cannot be stored. Each enclosing container adds its key as this propagates."""

    def __init__(self, what: str, remedy: str) -> None:
        self.what = what
        self.remedy = remedy
        self.keys: list[Any] = []


class Unbuildable(Exception):
    """A stored value is intact, but this process lacks something that is needed to build it."""

    def __init__(
        self, problem: str, remedy: str, kind: type[CheckpointError] = UnsupportedStateError
    ) -> None:
        self.problem = problem
        self.remedy = remedy
        self.kind = kind


@contextlib.contextmanager
def blaming_host(what: str, remedy: str) -> Iterator[None]:
    """Raise any failure in the block as `Unbuildable`, so that it is not taken for corruption."""
    try:
        yield
    except (MemoryError, RecursionError):
        raise
    except Exception as error:
        raise Unbuildable(f"{what} raised {type(error).__name__}: {error}", remedy) from error


def built(build: Callable[[], T], where: Callable[[], str]) -> T:
    """Call `build`, which decodes verified bytes, and turn its failure into a public error.

    `where` returns the value's path, for the message.
    """
    cause: BaseException
    try:
        return build()
    except CheckpointError:
        raise
    except Unbuildable as error:
        cause, why = error.__cause__ or error, error
    except MemoryError as error:
        cause, why = error, Unbuildable("memory ran out", FREE_MEMORY, CheckpointError)
    except RecursionError as error:
        remedy = "Raise the limit with `sys.setrecursionlimit`."
        cause, why = error, Unbuildable("Python's stack ran out", remedy, CheckpointError)
    except MALFORMED as error:
        raise CorruptCheckpointError(f"{where()} is damaged: {error!r}") from error
    raise why.kind(
        f"{where()} is intact, but cannot be built here: {why.problem}. Nothing was changed. "
        f"{why.remedy} Or leave that entry out."
    ) from cause
