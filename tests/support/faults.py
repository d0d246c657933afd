"""States that say which save they are from, and storage that a test can get in the way of."""

import contextlib
import errno
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fsspec import AbstractFileSystem

import shardkeep
from shardkeep.shard_io.storage import local

NO_RECORD = "has all its shards but no commit record"
stops_before_a_commit = pytest.mark.filterwarnings(f"ignore:.*{NO_RECORD}")
"""For a test whose jobs stop where it cannot be told whether they have committed."""
goes_back_again = pytest.mark.filterwarnings("ignore:.*( is abandoned|An earlier job began at)")


def state_of(step, job=1, size=3000):
    values = torch.arange(size, dtype=torch.int32) * 7 + job * 1_000_003 + step * 101
    return {"stamp": f"{job}/{step}", "weights": values, "more": {"half": values[::2] + 1}}


def blank(size=3000):
    return state_of(0, 0, size)


def which(state):
    """The `(job, step)` that a state is from. All of it must be from that save."""
    job, step = map(int, state["stamp"].split("/"))
    expected = state_of(step, job, len(state["weights"]))
    assert torch.equal(state["weights"], expected["weights"])
    assert torch.equal(state["more"]["half"], expected["more"]["half"])
    return job, step


def restored(source, size=3000, **options):
    state = blank(size)
    checkpoint = shardkeep.restore(source, state, collective=False, **options)
    job, step = which(state)
    assert step == checkpoint.step
    return job, step


def run_job(root, steps, job=1, *, resume=True, **options):
    """Save the steps one after another, and return their checkpoints."""
    with shardkeep.Checkpointer(root, **options) as checkpointer:
        if resume:
            checkpointer.resume(blank())
        return [checkpointer.save(step, state_of(step, job)).result() for step in steps]


def steps_in(root, **options):
    """The steps that stand, abandoned ones too."""
    return [checkpoint.step for checkpoint in shardkeep.checkpoints(root, all=True, **options)]


def leave_uncommitted(folder):
    """Make a checkpoint on a disk look as a kill just before its commit leaves it."""
    Path(folder, "commit.msgpack").rename(Path(folder, ".commit.msgpack.0123abcd.tmp"))


def attempts_in(root):
    return sorted(path.name for path in Path(root).glob("step-*"))


def order_of(path):
    """Where an attempt stands among the others, worked out from its name alone."""
    epoch, writer, number = re.search(r"step-\d+-(\d+)-(\w+)-(\d+)", path).groups()
    return int(epoch), writer, int(number)


def flip(path, at=100):
    data = bytearray(Path(path).read_bytes())
    data[at] ^= 4
    Path(path).write_bytes(data)


def outcome(function, *args, **options):
    """What a call returns, or the error of ours that it raises."""
    try:
        return function(*args, **options)
    except shardkeep.CheckpointError as error:
        return error


def in_threads(size, function):
    """Call `function(rank, group)` on ranks that are threads, and so can share a mock."""
    store = dist.HashStore()
    with ThreadPoolExecutor(size) as pool:
        groups = [dist.ProcessGroup(store, rank, size) for rank in range(size)]
        return list(pool.map(function, range(size), groups))


@contextlib.contextmanager
def group_timeout(seconds):
    """What is opened in the block waits this long for a live rank that is late."""
    backend = dist.group.WORLD._get_backend(dist.group.WORLD._device_types[0])
    before, backend.options._timeout = backend.options._timeout, timedelta(seconds=seconds)
    try:
        yield
    finally:
        backend.options._timeout = before


def refuse(number=errno.EIO):
    raise OSError(number, os.strerror(number))


class Objects(AbstractFileSystem):
    """One client of an object store that is a dict. Each request is `through(verb, path, act)`."""

    protocol = "memory"
    cachable = False

    def __init__(self, objects, through=lambda verb, path, act: act()):
        super().__init__()
        self.objects = objects
        self.through = through

    def _get(self, path):
        if (data := self.objects.get(path)) is None:
            raise FileNotFoundError(path)
        return data

    def _children(self, path):
        found = {}
        for key, data in self.objects.copy().items():
            if key.startswith(f"{path}/"):
                name, slash, _ = key[len(path) + 1 :].partition("/")
                kind = "directory" if slash else "file"
                found[name] = {"name": f"{path}/{name}", "type": kind, "size": len(data)}
        return list(found.values())

    def ls(self, path, detail=True, **_):
        return self.through("list", path, lambda: self._children(path))

    def info(self, path, **_):
        def act():
            if self._children(path):
                return {"name": path, "type": "directory", "size": 0}
            return {"name": path, "type": "file", "size": len(self._get(path))}

        return self.through("stat", path, act)

    def cat_file(self, path, start=None, end=None, **_):
        return self.through("get", path, lambda: self._get(path)[start:end])

    def pipe_file(self, path, value, **_):
        self.through("put", path, lambda: self.objects.update({path: value}))

    def rm_file(self, path):
        self.through("delete", path, lambda: self.objects.pop(path, None))


class _System:
    CALLS = (
        *("open", "close", "write", "pwrite", "fsync", "ftruncate", "replace"),
        *("link", "unlink", "mkdir", "rmdir", "stat", "scandir"),
    )

    def __init__(self, through, without):
        self._through = through
        self._without = without
        self._paths = {}

    def __getattr__(self, name):
        if name in self._without:
            raise AttributeError(name)
        real = getattr(os, name)

        def call(first, *rest):
            def act(*others):
                result = real(first, *(others or rest))
                if name == "open":
                    self._paths[result] = first
                return result

            act.args = (first, *rest)
            return self._through(name, self._paths.get(first, first), act)

        return call if name in self.CALLS else real


@contextlib.contextmanager
def system_calls(through=lambda name, path, act: act(), without=()):
    """Send the local back end's system calls to `through(name, path, act)`.

    `act()` makes the call, whose arguments are `act.args`; `act(*others)` replaces all but the
    first. The names in `without` are missing from `os`, as on another platform.
    """
    local.os = _System(through, without)
    try:
        yield
    finally:
        local.os = os


class Gate:
    """Holds up the first call that `matches(name, path)` until it is opened."""

    def __init__(self, matches):
        self._matches = matches
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, name, path, act):
        if self._matches(name, path) and not self.reached.is_set():
            self.reached.set()
            self.opened.wait(120)
        return act()


def without_syncing(name, path, act):
    return None if name == "fsync" else act()


def shard_sync(name, path):
    return name == "fsync" and ".shard" in path


def commit_rename(name, path):
    return name == "replace" and "commit" in os.path.basename(path)


def failing(matches, number=errno.EIO):
    return lambda name, path, act: refuse(number) if matches(name, path) else act()
