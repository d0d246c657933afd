"""What Shardkeep raises, how it warns, and what is kept out of every message."""

from __future__ import annotations

import io
import logging
import re
import sys
import traceback
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

# One slash after the scheme is enough, because `pathlib` shortens a URL to that.
_IN_ONE_URL = r"(?:(?!:/).)"
_CREDENTIALS = re.compile(
    # `user:password@`. A colon that is followed by a port does not begin a password. A password
    # that was pasted in without escaping may contain a slash or a space.
    rf"""(://?)[^/\s:\[]*:(?!\d*[.,:;)'"]*(?:[/\s]|$))(?:[^/\s]*|{_IN_ONE_URL}*?)(?=@)"""
    # `token@`, which HTTP sends as credentials. In other schemes it names a user or a container.
    r"|(https?://?)[^/\s]+(?=@)",
    re.IGNORECASE,
)
_QUERY = re.compile(rf"""(:/{_IN_ONE_URL}*?\?)[\w.%-]+=(?:\S*[^\s.,:;)'"])?""")


def redacted(text: str) -> str:
    """Replace the credentials and the query of each URL in a text with `***`.

    All of a query goes, because each service has its own names for tokens and signatures.
    """
    if ":/" not in text:
        return text
    return _QUERY.sub(r"\1***", _CREDENTIALS.sub(r"\1\2***", text))


def escaped(text: str, *, keep: str = "") -> str:
    """Spell out control characters, so that text from a file cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c in keep or _is_text(c) else ascii(c)[1:-1] for c in text)


def _is_text(character: str) -> bool:
    """`isprintable` leaves out the spaces and joiners of some scripts."""
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in "\u200c\u200d"


def safe_message(text: str) -> str:
    """What every error, warning and log record goes through. It may have several lines."""
    return escaped(redacted(text), keep="\n\t")


def safe_cause(error: BaseException) -> BaseException | None:
    """For `raise ... from`: another library's error, or None if its traceback must not be shown."""
    text = "".join(traceback.format_exception(error, limit=0))
    return error if safe_message(text) == text else None


def _filter_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if record.exc_info and (error := record.exc_info[1]) and not safe_cause(error):
        message += "\n" + "".join(traceback.format_exception(error))
        record.exc_info = None
    if (safe := safe_message(message)) != record.getMessage():
        record.msg, record.args = safe, ()
    return True


log = logging.getLogger("shardkeep")
log.addFilter(_filter_record)


class CheckpointError(Exception):
    """Base of every error that Shardkeep raises."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(safe_message(it) if isinstance(it, str) else it for it in args))


class UsageError(CheckpointError, ValueError):
    """An argument or a sequence of calls cannot work."""


class StateChangedError(UsageError):
    """Under `overlap=True`, a tensor changed before it had been copied. That save was dropped."""


class UnsupportedStateError(CheckpointError, TypeError):
    """The state holds something that cannot be stored exactly."""


class StateMismatchError(CheckpointError, ValueError):
    """The state does not fit the checkpoint, or the ranks' states do not fit each other."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The source holds no checkpoint, or none of the step that was asked for."""


class CorruptCheckpointError(CheckpointError):
    """Stored bytes are missing, or are not the ones that were written."""


class NewerFormatError(CheckpointError):
    """An intact checkpoint was written by a later release, in a format that this one lacks."""


class StorageError(CheckpointError, OSError):
    """The storage refused or failed. That says nothing about the checkpoints on it."""


class RankLostError(CheckpointError, TimeoutError):
    """A rank died, stalled or never made the call. The Checkpointer cannot be used again."""


class SupersededError(CheckpointError):
    """Another job writes to this root, or has committed to it since this one resumed."""


class OutcomeUnknownError(CheckpointError):
    """The save may or may not have committed. Nothing was deleted."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but not everything is as it was saved or asked for."""


def warn(message: str, *, speaks: bool = True) -> None:
    """Warn the caller, and the log too where the program keeps one. It is on the screen once.

    If another rank `speaks` for this one, only the filters here see the warning.
    """
    message = safe_message(message)
    if speaks and log.hasHandlers():
        log.warning("%s", message)
    show = warnings.showwarning

    def show_nowhere(warning: Any, kind: Any, *where: Any, **named: Any) -> None:
        if kind is CheckpointWarning and str(warning) == message:
            show(warning, kind, where[0], where[1], io.StringIO(), None)
        else:  # Another thread has warned meanwhile.
            show(warning, kind, *where, **named)

    try:
        if not speaks or _is_logged_to_screen():
            warnings.showwarning = show_nowhere  # type: ignore[assignment]
        warnings.warn(message, CheckpointWarning, stacklevel=2)
    finally:
        if warnings.showwarning is show_nowhere:
            warnings.showwarning = show


def _is_logged_to_screen() -> bool:
    screens = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    logger: logging.Logger | None = log if log.isEnabledFor(logging.WARNING) else None
    while logger:
        for handler in logger.handlers:
            is_stream = isinstance(handler, logging.StreamHandler) and handler.stream in screens
            if is_stream and handler.level <= logging.WARNING:
                return True
        logger = logger.parent if logger.propagate else None
    return False


def release_frames(error: BaseException) -> None:
    """Drop the tracebacks of an error that is going to be stored, after logging them as DEBUG.

    Their frames refer to tensors and to the staging pool.
    """
    log.debug("%s", "".join(traceback.format_exception(error)))
    chain, seen = [error], set()
    while chain:
        if id(link := chain.pop()) not in seen:
            seen.add(id(link))
            link.__traceback__ = None
            chain += filter(None, (link.__cause__, link.__context__))


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names for a message, and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return escaped(", ".join(listed[:most])) + rest


def describe_error(error: BaseException) -> str:
    """Another library's error, without its `repr`: aiohttp's has a request's secret headers."""
    return f"{type(error).__name__}: {error}"
