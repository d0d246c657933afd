"""Storage calls that return after their deadline, when the call that made them has ended."""

import contextlib
import itertools
import os
import threading
from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep import CorruptCheckpointError
from shardkeep.common.deadline import Deadline
from shardkeep.offline import export_ranks
from shardkeep.shard_io.storage import paths
from tests.support import faults
from tests.support.faults import Objects, blank, outcome, state_of, which

STORAGE_CREWS = ("call", "read", "write", "list", "delete", "gather", "export")
of_earlier_tests = set()


@pytest.fixture(autouse=True)
def note_threads_of_earlier_tests():
    of_earlier_tests.update(threading.enumerate())


def join_stragglers():
    for thread in set(threading.enumerate()) - of_earlier_tests:
        if thread.name.startswith("shardkeep-") and thread.name.endswith(STORAGE_CREWS):
            thread.join(60)


def test_a_read_that_returns_late_leaves_the_live_weights_alone():
    def through(verb, path, act):
        return gate(verb, path, act)

    def weights_are_read(verb, path):
        # The first read of the data is for the plain values, and the second for the tensors.
        return verb == "get" and path.endswith("-0.shard") and next(reads)

    objects, state = {}, blank()
    faults.run_job("run", [1], filesystem=Objects(objects))
    reads, gate = iter([False, *[True] * 9]), faults.Gate(weights_are_read)
    with shardkeep.Checkpointer("run", timeout=1, filesystem=Objects(objects, through)) as job:
        with pytest.raises(shardkeep.StorageError, match="No progress"):
            job.resume(state)
        job.resume(state)
        assert which(state) == (1, 1)
    state["weights"] += 1
    trained = state["weights"].tolist()
    gate.opened.set()
    join_stragglers()
    assert state["weights"].tolist() == trained


TIMEOUT = 0.25
PUBLISHING = ("replace", "put")


class Late:
    """Holds up the storage call of that number, before or after it takes effect."""

    def __init__(self, number, acts_first):
        self.held = None
        self.released = threading.Event()
        self._number, self._acts_first, self._counter = number, acts_first, itertools.count()

    def __call__(self, name, path, act):
        if next(self._counter) != self._number:
            return act()
        self.held = name, str(path)
        if not self._acts_first:
            self.released.wait(60)
            return act()
        try:
            return act()
        finally:
            self.released.wait(60)


class Disk:
    def __init__(self, folder):
        self.folder, self.options = str(folder), {}

    def through(self, late):
        return faults.system_calls(late)

    def files(self):
        paths = (os.path.join(top, n) for top, _, names in os.walk(self.folder) for n in names)
        return {path: Path(path).read_bytes() for path in paths}


class Store:
    def __init__(self, folder):
        self._client = Objects({})
        self.folder, self.options = "bucket", {"filesystem": self._client}

    @contextlib.contextmanager
    def through(self, late):
        self._client.through = late
        yield
        self._client.through = lambda verb, path, act: act()

    def files(self):
        return dict(self._client.objects)


def save(storage, state):
    options = {"timeout": TIMEOUT, "keep_last": 1, "staging_bytes": 16384, **storage.options}
    with shardkeep.Checkpointer(f"{storage.folder}/run", **options) as checkpointer:
        checkpointer.resume(state)
        checkpointer.save(2, state_of(2))


def restore(storage, state):
    shardkeep.restore(f"{storage.folder}/run", state, timeout=TIMEOUT, **storage.options)


def export(storage, state):
    shardkeep.export(f"{storage.folder}/run", f"{storage.folder}/out.pt", **storage.options)


@pytest.mark.filterwarnings("ignore:Could not")
@pytest.mark.parametrize("every", [pytest.param(1, marks=pytest.mark.slow), 11])
@pytest.mark.parametrize("acts_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "call"), [*itertools.product([Disk, Store], [save, restore]), (Disk, export)]
)
@faults.stops_before_a_commit
def test_nothing_changes_when_any_one_call_returns_late(
    tmp_path, monkeypatch, kind, call, acts_first, every
):
    for module in (paths, export_ranks):  # An export takes no `timeout`.
        monkeypatch.setattr(module, "Deadline", lambda: Deadline(TIMEOUT))
    for number in itertools.count(every // 2, every):
        storage, state, late = kind(tmp_path / str(number)), blank(), Late(number, acts_first)
        faults.run_job(f"{storage.folder}/run", [1], **storage.options)
        with storage.through(late):
            error = outcome(call, storage, state)
            state["weights"].fill_(7)
            before = storage.files()
            late.released.set()
            join_stragglers()
        if late.held is None:
            break
        after, (name, path) = storage.files(), late.held
        assert state["weights"].eq(7).all() and not isinstance(error, CorruptCheckpointError)

        # The one call that was under way may still take effect, but none may follow it.
        changed = {p for p in before.keys() | after.keys() if before.get(p) != after.get(p)}
        changed = {p for p in changed if not p.endswith(".tmp")}
        may_act = not acts_first and name in (*PUBLISHING, "unlink", "delete")
        assert len(changed) <= may_act, (late.held, changed)
        if name in PUBLISHING and changed and "commit" in path:
            assert isinstance(error, shardkeep.OutcomeUnknownError)
        found = faults.restored(f"{storage.folder}/run", **storage.options)
        assert found == (1, 2) if call is save and not error else found in [(1, 1), (1, 2)]
        if call is export and (out := Path(storage.folder, "out.pt")).exists():
            assert which(torch.load(out)) == (1, 1)
    assert number > 8


def test_a_write_that_returns_late_cannot_read_a_later_saves_bytes(tmp_path):
    def through(name, path, act):
        if name == "pwrite" and "step-00000001" in path and ".shard" in path and not seen:
            seen.append(bytes(act.args[1]))
            released.wait(60)
            seen.append(bytes(act.args[1]))
        return act()

    seen, released = [], threading.Event()
    with faults.system_calls(through), shardkeep.Checkpointer(tmp_path, timeout=1) as checkpointer:
        checkpointer.save(1, state_of(1))
        assert isinstance(outcome(checkpointer.wait), shardkeep.StorageError)
        checkpointer.save(2, state_of(2))
        checkpointer.wait()
        released.set()
        join_stragglers()
    assert seen[0] == seen[1] and faults.steps_in(tmp_path) == [2]
