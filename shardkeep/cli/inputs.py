"""Parses the values of command-line options, and explains what is wrong with a bad one."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from shardkeep.common import arguments
from shardkeep.common.schema import Step
from shardkeep.errors import UsageError, some

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def metadata(argument: str) -> dict[str, Any]:
    """Parse a JSON object that is given as a file's path, as `-` for standard input, or inline."""
    if argument.lstrip().startswith("{"):
        return _json_object(argument, "--metadata")
    try:
        data = (
            sys.stdin.buffer.read() if argument == "-" else Path(argument).expanduser().read_bytes()
        )
    except OSError as error:
        raise UsageError(f"Cannot read the metadata in {argument}: {error.strerror}.") from error
    return _json_object(data, argument)


def _explain(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not before and not after:
        return "it is empty"
    if before.endswith(",") and after.startswith(("}", "]")):
        cause = "a comma after the last item is not allowed"
    elif after.startswith(("//", "/*", "#", "```")):
        cause = "comments and code fences are not allowed"
    elif after.startswith(("'", "\u2018", "\u201c")):
        cause = 'text must be in straight double quotes (")'
    else:
        cause = error.msg.lower()
    return f"at line {error.lineno}, column {error.colno}, {cause}"


def _json_object(text: str | bytes, where: str) -> dict[str, Any]:
    def refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(k for k, _ in pairs).items() if count > 1]:
            raise ValueError(f"it gives {some(repeated)} more than once")
        return dict(pairs)

    try:
        value = json.loads(text, object_pairs_hook=refuse_duplicate_keys)
    except UnicodeDecodeError as error:
        raise UsageError(f"{where} is neither UTF-8 nor UTF-16. Save it as UTF-8.") from error
    except json.JSONDecodeError as error:
        raise UsageError(f"{where} is not valid JSON: {_explain(error)}.") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise UsageError(f'{where} must hold one JSON object, such as {{"license": "MIT"}}.')
    return value


def storage_options(pairs: list[str] | None) -> dict[str, Any]:
    """Parse `KEY=VALUE` pairs. A value is text unless it is true, false, null or a JSON object."""
    options: dict[str, Any] = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not key or not equals:  # The text may be a secret, so the message leaves it out.
            raise UsageError(
                "A storage option is KEY=VALUE, such as endpoint_url=http://host:9000."
            )
        words = {"true": True, "false": False, "null": None}
        is_object = text.startswith("{")
        options[key] = _json_object(text, key) if is_object else words.get(text.lower(), text)
    return options


def renames(pairs: list[str] | None) -> dict[str, str | None]:
    """Parse `OLD=NEW` pairs. Either side may be empty, and `OLD=None` drops the entries."""
    renames: dict[str, str | None] = {}
    for pair in pairs or ():
        old, equals, new = pair.partition("=")
        if not equals or old in renames:
            raise UsageError(
                f"Expected OLD=NEW, such as model/old.=model/new., once for each OLD, not {pair!r}."
            )
        renames[old] = None if new == "None" else new
    return renames


def step(text: str | None) -> Step:
    try:
        return (
            None if text is None else arguments.wanted_step(text if text == "best" else int(text))
        )
    except ValueError:
        raise UsageError(
            f"A step is a whole number of at least 0, or best, not {text!r}."
        ) from None


def seconds(text: str) -> float:
    if text == "0":
        return 0
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhd])", text)):
        raise UsageError(f"Expected a time such as 90s, 30m, 12h or 7d, but got {text!r}.")
    return float(match[1]) * _SECONDS[match[2]]
