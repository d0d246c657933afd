"""Sends a real SIGINT to this process at a chosen line of a call."""

import signal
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
            *(
                _LIBRARY / name
                for name in ("threading.py", "queue.py", "contextlib.py", "concurrent")
            ),
        ],
    )
)


class Lines:
    """Counts the lines that the main thread runs, and sends the signal before one of them."""

    def __init__(self, chosen=lambda place, visits: False):
        self._chosen = chosen
        self.visits = {}
        """How often each `(file, line)` was reached, in the order of their first visits."""
        self.struck = None

    def _trace(self, frame, event, _):
        if self.struck or not frame.f_code.co_filename.startswith(_WATCHED):
            return None
        if event == "line":
            place = frame.f_code.co_filename, frame.f_lineno
            self.visits[place] = self.visits.get(place, 0) + 1
            if self._chosen(place, self.visits[place]):
                self.struck = place
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
                return None
        return self._trace

    # Not `contextlib.contextmanager`, whose own lines would be struck.
    def __enter__(self):
        self._handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        self._tracer = sys.gettrace()
        sys.settrace(self._trace)

    def __exit__(self, *_):
        sys.settrace(self._tracer)
        signal.signal(signal.SIGINT, self._handler)


def at(place, visit=1):
    return Lines(lambda here, visits: (here, visits) == (place, visit))
