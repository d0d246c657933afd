"""A real SIGINT at any line of a call comes out as KeyboardInterrupt, and nothing hangs."""

import functools
import gc
import itertools
import os
import random
import signal
import threading
import time

import pytest
import torch

import shardkeep
from shardkeep.shard_io.write.chunk_queue import ChunkQueue
from tests.support import faults, interrupts, sweeps
from tests.support.faults import Objects, blank, outcome, state_of, which
from tests.support.same import assert_same

PURE = ("/state/", "records.py", "plan.py", "boxes.py", "messages.py")
COLLECTIVE = ("/comm/", "/saving/", "checkpointer.py", "/restoring/restore.py", "/select.py")


def trained(steps):
    """A state with every kind of entry. Its `stamp` says which it is."""
    model = torch.nn.Linear(4, 4)
    for parameter in model.parameters():
        parameter.data.fill_(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.5)
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    live = {"model": model, "optimizer": optimizer, "turned": torch.full((3, 2), steps).T}
    return state_of(steps) | live | {"own": shardkeep.PerRank([steps])}


def assert_is(state, step):
    expected = trained(step)
    assert which(state) == (1, step) and state["own"].value == [step]
    assert_same(state["turned"], expected["turned"])
    for key in ("model", "optimizer"):
        assert_same(state[key].state_dict(), expected[key].state_dict())


def with_a_save_in_flight(job):
    job.save(1, trained(1))


def with_a_failed_save(job):
    with faults.system_calls(faults.failing(faults.shard_sync)):
        job.save(1, trained(1)).exception()


def saving(job):
    return functools.partial(job.save, 2, trained(2))


CALLS = {
    "the first save": (lambda job: None, saving, {}),
    "a later save": (with_a_save_in_flight, saving, {"reuse_unchanged": True}),
    "a save that waits for slots": (with_a_save_in_flight, saving, {"staging_bytes": 4096}),
    "resume": (with_a_save_in_flight, lambda job: functools.partial(job.resume, trained(3)), {}),
    "wait": (with_a_save_in_flight, lambda job: job.wait, {}),
    "wait for a failure": (with_a_failed_save, lambda job: job.wait, {}),
    "close": (with_a_save_in_flight, lambda job: job.close, {}),
    "close on a failure": (with_a_failed_save, lambda job: job.close, {}),
}


def interrupted(call, lines):
    """Make the call. If the interrupt strikes, it must be what comes out."""
    try:
        with lines:
            result = outcome(call)
    except KeyboardInterrupt:
        assert lines.struck
        return None
    assert not lines.struck, f"the interrupt at {lines.struck} was lost"
    return result


def strike(root, name, lines):
    before, call, options = CALLS[name]
    job = shardkeep.Checkpointer(root, keep_last=1, **options)
    before(job)
    interrupted(call(job), lines)
    assert gc.isenabled() and torch.is_grad_enabled(), lines.struck

    later = outcome(job.wait)
    assert later is None or "EIO" in str(later), lines.struck
    if name.startswith("close"):
        job.close()
        job = shardkeep.Checkpointer(root)
    state = trained(0)
    if resumed := job.resume(state):
        assert_is(state, resumed.step)
    assert resumed or before is not with_a_save_in_flight
    job.save(4, trained(4))
    job.close()
    assert shardkeep.restore(root, state).step == 4
    assert_is(state, 4)


def strikes(visits):
    """Each line at its first and last visit. Of code that only computes, a sample will do."""
    for number, (place, count) in enumerate(visits.items()):
        if not any(part in place[0] for part in PURE):
            yield from ((place, visit) for visit in sorted({1, count}))
        elif number % 20 == 0:
            yield place, 1


@pytest.mark.parametrize("every", [sweeps.slow(3), 47])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_may_be_interrupted_at_any_line(tmp_path, name, every, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    threads = set(threading.enumerate())
    strike(tmp_path / "warm", name, interrupts.Lines())
    strike(tmp_path / "trial", name, trial := interrupts.Lines())
    chosen = list(strikes(trial.visits))
    struck = 0
    for number, (place, visit) in enumerate(chosen[:: min(every, len(chosen) // 20)]):
        strike(tmp_path / str(number), name, lines := interrupts.at(place, visit))
        struck += bool(lines.struck)
    assert struck > 0.7 * number
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive(), thread.name


def test_close_returns_after_an_interrupt_around_the_copy(tmp_path):
    strike(tmp_path / "trial", "the first save", trial := interrupts.Lines())
    files = ("saving/queue.py", "pending.py", "chunk_queue.py", "signals.py")
    outcomes = set()
    for number, place in enumerate(it for it in trial.visits if it[0].endswith(files)):
        with shardkeep.Checkpointer(tmp_path / str(number)) as job:
            interrupted(saving(job), interrupts.at(place, trial.visits[place]))
        outcomes.add(tuple(faults.steps_in(tmp_path / str(number))))
    assert outcomes == {(), (2,)}


@pytest.mark.parametrize("every", [sweeps.slow(3), 41])
@pytest.mark.parametrize("name", ["the first save", "resume", "close"])
def test_an_interrupt_on_one_rank_leaves_no_other_waiting(ranks, tmp_path, name, every):
    def job(rank, root, victim, place):
        """One rank is interrupted and leaves. The other must end its call, and not by a timeout."""
        before, call, options = CALLS[name]
        lines = interrupts.at(place if rank == victim else None)
        with faults.system_calls(faults.without_syncing):
            checkpointer = shardkeep.Checkpointer(root, timeout=60, **options)
            before(checkpointer)
            errors = str((interrupted(call(checkpointer), lines), outcome(checkpointer.close)))
        assert "No word" not in errors and "does not answer" not in errors, place
        return list(lines.visits), lines.struck

    visited = ranks.run(2, job, tmp_path / "trial", None, None)
    cases = []
    for victim, (places, _) in enumerate(visited):
        places = [it for it in places if any(part in it[0] for part in COLLECTIVE)]
        cases += [(victim, place) for place in places[victim :: every * 3]]
    struck = 0
    for number, (victim, place) in enumerate(cases):
        root = tmp_path / str(number)
        struck += bool(ranks.run(2, job, root, victim, place)[victim][1])
        for checkpoint in shardkeep.checkpoints(root):
            assert which(shardkeep.load(checkpoint)) == (1, checkpoint.step)
    assert struck > len(cases) / 2


def test_signals_at_random_times_never_cost_an_acknowledged_save(tmp_path):
    """Another thread sends them, so they also land between the bytecodes of one line."""
    chance, acknowledged, interrupts_seen = random.Random(0), None, 0
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with faults.system_calls(faults.without_syncing):
        job = shardkeep.Checkpointer(tmp_path, keep_last=1, staging_bytes=4096)
        for step in range(1, 60):
            timer = threading.Timer(chance.random() * 0.02, os.kill, (os.getpid(), signal.SIGINT))
            state, future = trained(0) | state_of(step), None
            try:
                timer.start()
                future = job.save(step, state)
                job.wait()
                time.sleep(60)
            except KeyboardInterrupt:
                interrupts_seen += 1
            timer.join()
            job.wait()
            acknowledged = future.result().step if future else acknowledged
            if acknowledged:
                assert which(shardkeep.load(tmp_path))[1] >= acknowledged
        job.close()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert interrupts_seen == 59 and gc.isenabled()


def test_a_handlers_ordinary_error_comes_out_of_the_save_that_it_interrupts(tmp_path, monkeypatch):
    def time_is_up(*_):
        raise TimeoutError("alarm")

    def put(queue, item, real=ChunkQueue.put):
        os.kill(os.getpid(), signal.SIGUSR1)
        real(queue, item)

    before = signal.signal(signal.SIGUSR1, time_is_up)
    try:
        with shardkeep.Checkpointer(tmp_path) as job:
            with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="alarm"):
                patch.setattr(ChunkQueue, "put", put)
                job.save(1, state_of(1))
            job.save(2, state_of(2))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert faults.steps_in(tmp_path) == [2]


def test_ctrl_c_does_not_wait_for_storage_that_is_stuck():
    def stuck(verb, path, act):
        if verb == "get" and path.endswith("-0.shard") and not next(reads):
            os.kill(os.getpid(), signal.SIGINT)
            released.wait(120)
        return act()

    objects, reads, released = {}, itertools.count(), threading.Event()
    faults.run_job("run", [1], filesystem=Objects(objects))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            shardkeep.restore("run", blank(), filesystem=Objects(objects, stuck))
        assert time.monotonic() - began < 100  # The storage has not answered yet.
    finally:
        released.set()
        signal.signal(signal.SIGINT, before)
