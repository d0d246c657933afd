"""Ctrl-C at a chosen line of a call."""

import contextlib
import sys
import sysconfig
from pathlib import Path

import shardkeep

_LIBRARY = Path(sysconfig.get_path("stdlib"))
# The standard library's locks and futures are written in Python, so an interrupt lands there too.
_WATCHED = tuple(
    map(
        str,
        [
            Path(shardkeep.__file__).parent,
            *(_LIBRARY / name for name in ("threading.py", "queue.py", "concurrent")),
        ],
    )
)


class Lines:
    """Counts the lines that this thread runs, and raises KeyboardInterrupt before one of them."""

    def __init__(self, chosen=lambda place, visits: False):
        self._chosen = chosen
        self.visits = {}
        """How often each `(file, line)` was reached, in the order of their first visits."""
        self.struck = None

    def _trace(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(_WATCHED):
            return None
        if event == "line":
            place = frame.f_code.co_filename, frame.f_lineno
            self.visits[place] = self.visits.get(place, 0) + 1
            if self._chosen(place, self.visits[place]):
                self.struck = place
                raise KeyboardInterrupt  # This also ends the tracing.
        return self._trace

    @contextlib.contextmanager
    def traced(self):
        before = sys.gettrace()
        sys.settrace(self._trace)
        try:
            yield self
        finally:
            sys.settrace(before)


def at(place, visit=1):
    return Lines(lambda here, visits: (here, visits) == (place, visit))
