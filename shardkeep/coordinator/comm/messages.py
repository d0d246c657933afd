"""What ranks send each other in a round: typed reports and answers, and errors."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from shardkeep import errors
from shardkeep.errors import CheckpointError, StorageError

Report = TypeVar("Report")
Answer = TypeVar("Answer")
Converter = Callable[[Any], Any]


class Round(Generic[Report, Answer]):
    """One kind of round, declared as `Round[ReportType, AnswerType]("name")`.

    Both types are made of what msgpack carries, and of named tuples. Lists arrive as tuples, so
    declare them as `Sequence`.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def decode_reports(self, reports: list[Any]) -> list[Report]:
        convert = _converter(self._declared_types[0])
        return list(map(convert, reports)) if convert else reports

    def decode_answer(self, answer: Any) -> Answer:
        convert = _converter(self._declared_types[1])
        return convert(answer) if convert else answer

    @property
    def _declared_types(self) -> tuple[Any, ...]:
        return typing.get_args(vars(self)["__orig_class__"])


@functools.cache
def _converter(kind: Any) -> Converter | None:
    """The function that restores the named tuples in a decoded value. None if it has none."""
    if isinstance(kind, type) and hasattr(kind, "_fields"):
        fields = [_converter(it) for it in typing.get_type_hints(kind).values()]
        make = functools.partial(tuple.__new__, kind)  # Rank 0 calls it for each rank's report.
        return (lambda value: make(_convert_each(fields, value))) if any(fields) else make
    origin = typing.get_origin(kind)
    arguments = () if origin is typing.Literal else typing.get_args(kind)
    converters = [_converter(it) for it in arguments]
    if not any(converters):
        return None
    if origin is tuple and ... not in arguments:
        return lambda value: tuple(_convert_each(converters, value))
    (convert,) = filter(None, converters)
    if origin in (typing.Union, types.UnionType):
        return lambda value: None if value is None else convert(value)
    if issubclass(origin, Mapping):
        return lambda value: {key: convert(item) for key, item in value.items()}
    return lambda value: tuple(map(convert, value))


def _convert_each(converters: list[Converter | None], values: Any) -> list[Any]:
    items = list(values)
    for position, convert in enumerate(converters):
        if convert:
            items[position] = convert(items[position])
    return items


class Failure(NamedTuple):
    """An error on its way to other ranks, which raise it as the same public class."""

    kind: str
    text: str
    errno: int | None

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        public = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        if (kind := next(public, None)) is None:
            return cls(CheckpointError.__name__, f"{type(error).__name__}: {error}", None)
        text = getattr(error, "strerror", None) or str(error)
        return cls(kind.__name__, text, getattr(error, "errno", None))

    def to_error(self) -> CheckpointError:
        if self.errno:
            return StorageError(self.errno, self.text)
        return getattr(errors, self.kind)(self.text)
