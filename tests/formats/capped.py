"""A child process with caps on memory and time, so that a crash or a hang fails only one test."""

import contextlib
import importlib
import io
import multiprocessing
import resource
import signal
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import shardkeep
from shardkeep.cli import contents
from shardkeep.offline.loading import with_source
from shardkeep.shard_io.storage.paths import locate

SPARE_BYTES = 1 << 30
SECONDS = 30


def _cap_memory():
    warnings.simplefilter("ignore")
    importlib.import_module("torch")  # A CUDA build would take most of the spare memory.
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    most = data_pages * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _timed(function, *args):
    signal.alarm(SECONDS)  # With no handler, the signal also ends a loop in C.
    try:
        return function(*args)
    finally:
        signal.alarm(0)


class Child:
    def __init__(self):
        self._start()

    def _start(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _cap_memory)

    def run(self, function, *args):
        try:
            return self._pool.submit(_timed, function, *args).result()
        except BrokenProcessPool:
            self._start()
            raise AssertionError(f"The child crashed or ran out of time on {args}.") from None

    def close(self):
        self._pool.shutdown()


def _show(path):
    facts = with_source(locate(path), None, lambda found: contents.summary(found, None, None))
    with contextlib.redirect_stdout(io.StringIO()):
        contents.print_summary(facts)


CALLS = {
    "load": shardkeep.load,
    "verify": shardkeep.verify,
    "restore": lambda path: shardkeep.restore(path, {"x": None}, strict=False),
    "export": lambda path: shardkeep.export(path, Path(path).with_name("exported.pt")),
    "show": _show,
}


def outcome(call, path):
    """The class and text of the call's error, or None. Only our own errors are caught."""
    try:
        CALLS[call](path)
    except shardkeep.CheckpointError as error:
        return type(error), str(error)
    return None
