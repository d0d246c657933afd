"""What the ranks were told and what was done to them, in the order in which it happened.

| Kind | Noted | With |
|---|---|---|
| started | before a job's ranks are | `job`, each rank's node in `nodes`, the root's `commits` |
| resumed | by each rank | `job`, `rank`, `step`, `stamp`, `digests`, `warnings` |
| begun | by each rank, before it calls `save` | `job`, `step` |
| saved | by each rank, once that save's future has its result | `job`, `step`, `durable` |
| ended | by each rank | `job`, `rank`, and `error` and `text` unless it closed cleanly |
| damaged | once files have been changed or removed | `place`: a node, or `ROOT` and a `commit` |
| deleted | once the root has been emptied | in `spares`, a job that has committed there since |

Other kinds are only for whoever looks into a failure.
"""

import collections
import json
import os
import time
import types

ROOT = "root"


class Journal:
    """One file that the trial and all ranks append to."""

    def __init__(self, path):
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self._read = 0
        self._events = []
        self._by_job = collections.defaultdict(list)

    def note(self, kind, job=None, **details):
        event = {"kind": kind, "job": job, **details, "time": time.monotonic()}
        os.write(self._file, json.dumps(event).encode() + b"\n")

    def events(self, job=None):
        news = os.pread(self._file, os.fstat(self._file).st_size - self._read, self._read)
        for line in news.split(b"\n")[:-1]:
            self._read += len(line) + 1
            self._events.append(types.SimpleNamespace(**json.loads(line)))
            self._by_job[self._events[-1].job].append(self._events[-1])
        return self._events if job is None else self._by_job[job]

    def close(self):
        os.close(self._file)


def of(events, kind, job=None):
    return [event for event in events if event.kind == kind and job in (None, event.job)]
