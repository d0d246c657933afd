"""Slips and odd set-ups that cost nothing without `local`, and must not cost steps in silence."""

import contextlib
import errno
import functools
import itertools
import threading
import time
import warnings
import weakref
from pathlib import Path

import pytest
import torch

import shardkeep
from shardkeep.local_tier import flush_scheduler, node
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults, interrupts, sweeps
from tests.support.nodes import refusing_puts, train, until

pytestmark = pytest.mark.filterwarnings("ignore:This job has one node")


@pytest.fixture
def opened(tmp_path):
    return lambda: shardkeep.Checkpointer(tmp_path / "root", local=tmp_path / "local")


def test_a_with_that_ends_well_flushes_even_inside_an_except(opened, tmp_path):
    checkpointer = opened()
    try:
        raise MemoryError
    except MemoryError:
        with checkpointer:
            train(checkpointer)
    assert shardkeep.load(tmp_path / "root")["w"] == 3


def test_a_whole_run_inside_an_except_flushes_at_close(opened, tmp_path):
    try:
        raise MemoryError
    except MemoryError:
        train(checkpointer := opened())
        checkpointer.close()
    assert shardkeep.load(tmp_path / "root")["w"] == 3


def test_a_job_does_not_keep_the_exception_that_it_was_opened_under(opened):
    def fail():
        references.append(weakref.ref(model := torch.nn.Linear(1, 1)))
        raise MemoryError(model.in_features)

    references = []
    try:
        fail()
    except MemoryError:
        checkpointer = opened()
    with checkpointer:
        assert references[0]() is None


def test_a_flush_that_fails_on_the_way_out_leaves_the_jobs_own_error_standing(site, caplog):
    def body(me):
        me.save(1, True).result(), me.save(2).result()
        site.through = refusing_puts("step-")
        try:
            raise StopIteration
        except StopIteration:
            me.checkpointer.close()

    assert site.job("a", body) == [None] and "Step 2 is on the nodes" in caplog.text
    assert site.resumed("a") == (1, 2)


def test_one_path_on_two_storages_is_two_roots(site, tmp_path):
    site.crash_after("a", [1, 2])
    with shardkeep.Checkpointer(
        "run", filesystem=type("Other", (faults.Objects,), {})({}), local=site.folder / "a"
    ) as other:
        train(other)
    assert site.resumed("a") == (1, 2)


def test_a_roots_folder_goes_by_its_endpoint_and_not_by_its_keys():
    pytest.importorskip("s3fs")

    def digest(url, port, key="key"):
        options = {"client_kwargs": {"endpoint_url": f"http://127.0.0.1:{port}"}, "key": key}
        return node.address_of(locate(url, options | {"secret": "secret"}))

    assert digest("s3://b/run", 1) == digest("s3a://b/run/", 1, "new") != digest("s3://b/run", 2)


@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_job_that_passes_over_a_fast_commit_is_told_before_it_saves(site, rolls_back):
    def body(me):
        assert not rolls_back or me.resume(step=1) == (1, 1)
        me.save(2).result()

    site.crash_after("ab", [1, 2, 3])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "The nodes hold step 3")
        with contextlib.suppress(shardkeep.CheckpointWarning):
            site.start("ab", body)
    assert site.resumed("ab") == (1, 3)
    site.crash_after("ab", [4])
    assert not any("The nodes hold" in it for it in site.warnings)


@pytest.mark.parametrize("waits", [False, True])
def test_a_root_that_refuses_is_not_sent_every_save(site, monkeypatch, waits):
    def refuses(verb, path):
        return verb == "put" and "commit" in path and not records.append(path)

    def body(me):
        def save():
            me.save(next(steps)).result()
            return me.checkpointer.wait() if waits else time.sleep(0.02)

        until(lambda: (save(), len(records) > 1)[1])
        for _ in range(20):
            save()

    steps, records = itertools.count(1), []
    site.through = faults.failing(refuses, errno.EACCES)
    monkeypatch.setattr(flush_scheduler, "_FIRST_BACKOFF_SECONDS", 600)
    assert site.job("a", body, crashes=True) == [None]
    assert len(records) == 2


def test_a_flush_that_durable_saves_were_skipped_for_counts_as_a_failure(site):
    def body(me):
        me.save(1).result()
        gate.reached.wait()
        assert me.save(2, True).exception()
        site.through = refusing_puts()
        gate.opened.set()
        me.checkpointer.wait()
        me.save(3, True)
        me.checkpointer.wait()

    gate = site.gate("put", ".shard")
    (error,) = site.job("a", body, crashes=True, max_failures=1)
    assert isinstance(error, shardkeep.CheckpointError)
    assert any("That is 1 in a row" in it for it in site.warnings)


def test_max_failures_skips_saves_while_the_first_waits_for_the_root(site):
    def body(me):
        gate = site.gate("put", "writers")
        first, skipped = me.save(1), me.save(2)
        is_waiting = not first.done()
        gate.opened.set()
        me.checkpointer.wait()
        me.save(3)
        return is_waiting, str(skipped.exception()), first.result().step

    ((is_waiting, skipped, step),) = site.job("a", body, max_failures=1, timeout=10)
    assert is_waiting and "Step 2 was not saved" in skipped and step == 1


def test_the_path_of_a_fast_save_is_not_called_damaged(site):
    paths = site.job("abcd", lambda me: me.save(1).result().path, crashes=True)
    with pytest.raises(shardkeep.CheckpointError, match=r"lacks rank.*part of a fast save"):
        shardkeep.load(paths[0])
    site.crash_after("abcd", [2])
    with pytest.raises(shardkeep.CheckpointNotFoundError, match=r"replaced.*part of a fast save"):
        shardkeep.load(paths[0])


def test_a_node_is_seen_to_be_in_use_before_the_first_save(site):
    def body(me):
        folder = locate(site.files("a")[0].parent.parent)
        return node.is_occupied(folder), me.resume(), node.is_occupied(folder)

    site.crash_after("a", [1, 2])
    assert site.job("a", body, crashes=True) == [(True, (1, 2), True)]
    assert not node.is_occupied(locate(site.files("a")[0].parent.parent))


def test_a_new_node_is_seen_to_be_in_use_before_its_first_shard_is_begun(site):
    def look(name, path, act):
        if name == "open" and ".shard" in path and not seen:
            folders = filter(Path.is_dir, site.folder.glob("a/*/*"))
            seen.extend(node.is_occupied(locate(it)) for it in folders)
        return act()

    seen = []
    with faults.system_calls(look):
        site.crash_after("a", [1])
    assert seen == [True]


@sweeps.sampled(7)
@pytest.mark.parametrize("call", ["close", "resume"])
def test_ctrl_c_while_a_flush_is_set_going_leaves_nothing_to_hang_on(tmp_path, call, every):
    def strike(folder, lines):
        job = shardkeep.Checkpointer(folder / "root", local=folder / "local")
        train(job)
        job.wait()
        act = (
            job.close if call == "close" else functools.partial(job.resume, {"w": torch.tensor(0)})
        )
        with contextlib.suppress(KeyboardInterrupt), lines:
            act()
        job.close()
        with shardkeep.Checkpointer(folder / "root", local=folder / "local") as successor:
            assert successor.resume({"w": torch.tensor(0)}).step == 3

    with faults.system_calls(faults.without_syncing):
        strike(tmp_path / "trial", trial := interrupts.Lines())
        places = [it for it in trial.visits if it[0].endswith(("queue.py", "flush_scheduler.py"))]
        for number, place in enumerate(places[::every]):
            strike(tmp_path / str(number), interrupts.at(place))


def test_a_partners_disk_may_pause_for_longer_than_a_link_waits(site, caplog):
    def pause_once(name, path, act):
        is_copy = name == "pwrite" and "/b/" in path and "rank-00000" in path
        if is_copy and "step-00000002" in path and not resumes.is_set():
            resumes.wait(3)
            resumes.set()
        return act()

    site.columns, resumes = 1_000_000, threading.Event()
    with faults.system_calls(pause_once):
        site.crash_after("ab", [1, 2], timeout=8)
    site.wipe("a")
    assert "Trying once more" in caplog.text and site.resumed("cb") == (1, 2)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_rollback_does_not_prune_the_step_that_it_asks_for(site, restarts):
    def body(me):
        if restarts:
            me.resume()
        else:
            me.save(1, True), me.save(2), me.save(3)
        back = me.resume(step=1)
        me.save(2)
        return back

    if restarts:
        site.crash_after("ab", [1, 2, 3], keep_last=1)
    assert site.job("ab", body, keep_last=1) == [(1, 1)] * 2
    assert site.in_root() == ([(1, 3), (2, 2)] if restarts else [(1, 2)])
    assert all("The nodes hold step 3" in it for it in site.warnings)


def test_a_zombie_that_writes_during_the_sweep_does_not_stop_its_successor(site):
    def write_once(name, path, act):
        if name == "rmdir" and path == str(left) and not written:
            written.append((left / "rank-00001-0.shard").touch())
        return act()

    site.crash_after("ab", [1, 2])
    folder, written = site.files("a")[0].parent, []
    (left := folder.with_name(f"{folder.name[:-1]}9")).mkdir()
    with faults.system_calls(write_once):
        site.crash_after("ab", [3])
    assert written and not left.exists() and site.resumed("ab") == (2, 3)
