"""Formats and prints the command's output.

Control characters are escaped here, so that text stored in a file cannot control the terminal.
The credentials in URLs are redacted.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from shardkeep import errors


class OutputError(BaseException):
    """A write to standard output failed.

    It is not an `Exception`, so code that catches those cannot mistake it for a storage error.
    """

    def __init__(self, error: OSError) -> None:
        self.error = error


class Output:
    """Wraps standard output, so that a failed write is not taken for a storage error."""

    def __init__(self, stream: Any) -> None:
        # If standard output is closed, a read-only file stands in for it, so every write fails.
        self._stream = stream or open(os.devnull)  # noqa: SIM115
        self._stream.reconfigure(errors="backslashreplace")  # As Python does for standard error.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        return self._guarded(self._stream.write, text)

    def flush(self) -> None:
        self._guarded(self._stream.flush)

    def _guarded(self, call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except OSError as error:
            # Send what is still buffered to the null device, or the flush at exit would fail too.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            raise OutputError(error) from error


def escaped(text: object) -> str:
    return errors.escaped(errors.redacted(str(text)))


def print_line(line: object = "") -> None:
    print(escaped(line))


def print_error(kind: str, message: object) -> None:
    """Print an error, a warning or a note to standard error."""
    sys.stdout.flush()
    first, *rest = re.split(r"(?<=\.)\n", str(message))  # One line for each damaged file.
    with contextlib.suppress(OSError):  # The exit status must still tell what happened.
        for line in (f"{kind}: {first}", *(f"  {line}" for line in rest)) if sys.stderr else ():
            print(escaped(line), file=sys.stderr)


def table(rows: Sequence[Sequence[object]], *, right: Sequence[int] = ()) -> None:
    """Print aligned columns. Cells are never cut or wrapped, so that `grep` sees whole names.

    `right` lists the right-aligned columns. Rows may have fewer cells than others. A row's last
    cell does not widen its column, unless that column is right-aligned.
    """
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths: defaultdict[int, int] = defaultdict(int)
    for row in cells:
        for i, cell in enumerate(row):
            if i < len(row) - 1 or i in right:
                widths[i] = max(widths[i], cell_len(cell))
    for row in cells:
        padded = []
        for i, cell in enumerate(row):
            padding = " " * (widths[i] - cell_len(cell))
            padded.append(padding + cell if i in right else cell + padding)
        print_line("  ".join(padded).rstrip())


def print_json(value: Any, *, indent: int | None = 2) -> None:
    text = json.dumps(_strict(_without_secrets(value)), indent=indent, allow_nan=False)
    print(text.replace("\x7f", "\\u007f"))


def _without_secrets(value: Any) -> Any:
    """Metadata stays as the user stored it, since a script may read it back from here."""
    if isinstance(value, dict):
        return {key: it if key == "metadata" else _without_secrets(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(item) for item in value]
    return errors.redacted(value) if isinstance(value, str) else value


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are spelled as text."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def spans(numbers: Sequence[int]) -> str:
    """Format ascending numbers as ranges, such as `0-7,16`."""
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    found = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in found)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback that draws a progress bar on standard error, if that is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        doing,
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TransferSpeedColumn(),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
