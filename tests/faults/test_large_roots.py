"""A root that a long run has filled costs no more to use than a new one."""

import concurrent.futures
import dataclasses
import errno
import threading
from pathlib import Path

import fsspec
import pytest

import shardkeep
from harness import s3
from shardkeep.common import records
from shardkeep.coordinator import commit
from shardkeep.shard_io import catalog
from tests.support import faults
from tests.support.faults import Objects, blank, restored, run_job, state_of, steps_in, which


def filled(count, **rules):
    """The objects of a root of one job's checkpoints. Each has the first one's bytes."""
    objects = {}
    first, *_ = run_job("root", [1], filesystem=Objects(objects), **rules)
    model = catalog.parse_attempt(Path(first).name)
    files = {key.split("/")[-1]: objects.pop(key) for key in list(objects) if "step-" in key}
    record = records.decode_commit(files[catalog.COMMIT], "")
    for number in range(count):
        name = str(model._replace(number=number, step=number))
        record = dataclasses.replace(record, name=name, step=number, parent=record.name)
        files[catalog.COMMIT] = records.encode_commit(record)
        objects |= {f"root/{name}/{file}": data for file, data in files.items()}
    return objects


@pytest.mark.slow
def test_opening_and_resuming_3000_checkpoints_on_s3_takes_at_most_40_requests(bucket):
    (url, options), seen = bucket, []
    objects = filled(3000, keep_every=1)
    # The records of all but the newest few are never asked for, so they need no shards.
    newest = sorted(objects)[-13:]
    needed = {key: data for key, data in objects.items() if "commit" in key or key in newest}
    fsspec.filesystem("s3", **options).pipe({f"{url}/{key}": it for key, it in needed.items()})
    with s3.Proxy(options, lambda *request: seen.append(request)) as proxy:
        state = blank()
        with shardkeep.Checkpointer(
            f"{url}/root", keep_every=1, storage_options=proxy.options
        ) as job:
            assert job.resume(state).step == 2999 and which(state) == (1, 1)
            resuming = len(seen)
            job.save(3000, state_of(3000))
    assert resuming <= 40 and len(seen) - resuming <= 100


def test_an_older_checkpoint_is_not_read_and_need_not_be_readable():
    objects, read = filled(100, keep_every=1), set()

    def through(verb, path, act):
        if "step-" in path:
            read.add(catalog.parse_attempt(path.split("/")[1]).step)
        return faults.refuse(errno.EACCES) if "step-00000050" in path else act()

    store = Objects(objects, through)
    assert shardkeep.restore("root", blank(), filesystem=store).step == 99 and read == {99}
    assert shardkeep.restore("root", blank(), step=7, filesystem=store).step == 7
    objects[max(key for key in objects if "0.shard" in key)] = b""
    with pytest.warns(shardkeep.CheckpointWarning, match="Fell back"):
        run_job("root", [100], keep_every=1, filesystem=store)
    assert read <= {7, *range(90, 101)}


def test_retention_reads_an_old_checkpoint_once_it_is_due():
    objects = filled(30, keep_last=32, keep_every=10)
    run_job("root", range(30, 45), keep_last=32, keep_every=10, filesystem=Objects(objects))
    assert steps_in("root", filesystem=Objects(objects)) == [0, 10, *range(13, 45)]


def test_no_pause_on_a_store_makes_a_request_and_none_waits_for_retention():
    def through(verb, path, act):
        assert pausing.acquire(timeout=60), "A pause waits for the storage."
        pausing.release()
        if verb == "delete":
            stuck.set()
            freed.wait(120)
        return act()

    objects, pausing = filled(5, keep_last=2), threading.Lock()
    stuck, freed = threading.Event(), threading.Event()
    with shardkeep.Checkpointer("root", keep_last=2, filesystem=Objects(objects, through)) as job:
        job.resume(blank())
        for step in range(5, 9):
            with pausing:
                future = job.save(step, state_of(step))
            assert future.result(60).step == step and stuck.wait(60)
        assert steps_in("root", filesystem=Objects(objects)) == list(range(9))
        freed.set()
    assert steps_in("root", filesystem=Objects(objects)) == [7, 8]


def test_on_a_disk_the_next_save_is_written_only_when_retention_has_made_room(tmp_path):
    gate = faults.Gate(lambda name, path: name == "unlink" and "commit" in path)
    with faults.system_calls(gate), shardkeep.Checkpointer(tmp_path, keep_last=1) as job:
        job.save(1, state_of(1))
        job.save(2, state_of(2))
        assert gate.reached.wait(60)
        future = job.save(3, state_of(3))
        with pytest.raises(concurrent.futures.TimeoutError):
            future.result(1)
        assert len(faults.attempts_in(tmp_path)) == 2
        gate.opened.set()
    assert restored(tmp_path) == (1, 3) and steps_in(tmp_path) == [3]


@pytest.mark.parametrize(
    ("hides", "error"),
    [("folders", shardkeep.StorageError), ("record", shardkeep.OutcomeUnknownError)],
)
def test_a_first_commit_that_no_reader_would_find_is_not_acknowledged(monkeypatch, hides, error):
    def through(verb, path, act):
        if hides == "record" and path.endswith(catalog.COMMIT) and verb != "put":
            raise FileNotFoundError(path)
        return [] if hides == "folders" and (verb, path) == ("list", "root") else act()

    monkeypatch.setattr(commit, "_VISIBLE_WITHIN", 0)
    with pytest.raises(error, match="no resume would find it"):
        run_job("root", [1], filesystem=Objects({}, through))
