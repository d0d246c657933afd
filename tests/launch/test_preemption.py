"""Real signals to real ranks."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import shardkeep
from harness.ranks import Group
from shardkeep import Checkpointer
from shardkeep.launch.preemption import Preemption


def until_exit(root, work, **options):
    """Loop until a check ends the job, and return the step and the exit status."""
    step = None
    try:
        with Checkpointer(root) as checkpointer, Preemption(checkpointer, **options) as preemption:
            for step in itertools.count(1):
                work(step)
                preemption.check(step, {"weights": torch.full((8,), step)})
    except SystemExit as leaving:
        return step, leaving.code


@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGTERM), (2, signal.SIGUSR1)])
def test_a_signal_to_one_rank_makes_all_save_one_step_and_leave(ranks, tmp_path, victim, number):
    def job(rank):
        def work(step):
            if (rank, step) == (victim, 5):
                signal.raise_signal(number)
            dist.all_reduce(torch.ones(1))

        return until_exit(tmp_path, work)

    ((step, status),) = set(ranks.run(3, job))
    assert step in (5, 6) and status == 128 + number
    assert [c.step for c in shardkeep.checkpoints(tmp_path)] == [step]
    assert shardkeep.load(tmp_path)["weights"].tolist() == [step] * 8


def test_a_rank_that_is_behind_catches_up_with_one_that_waits_in_a_collective(ranks, tmp_path):
    def job(rank):
        def work(step):
            if (rank, step) == (1, 2):
                while not (tmp_path / "ahead").exists():
                    time.sleep(0.01)
                signal.raise_signal(signal.SIGTERM)
            if step == 40:
                (tmp_path / "ahead").touch()
                dist.barrier()

        return until_exit(tmp_path / "run", work)

    assert ranks.run(2, job) == [(40, 143)] * 2
    assert [c.step for c in shardkeep.checkpoints(tmp_path / "run")] == [40]


def test_the_clock_makes_ranks_of_uneven_pace_save_the_same_steps(ranks, tmp_path):
    def job(rank):
        saved = []
        with Checkpointer(tmp_path) as keeper, Preemption(keeper, every_minutes=0.001) as clock:
            for step in itertools.count(1):
                time.sleep(0.002 * rank)
                if step % 7 == 0:
                    dist.barrier()
                if clock.check(step, {"step": step}):
                    saved.append(step)
                if len(saved) == 6:
                    return saved

    first, *others = ranks.run(3, job)
    assert others == [first, first]
    assert [c.step for c in shardkeep.checkpoints(tmp_path)] == first


def test_every_steps_saves_its_multiples_to_the_root_between_fast_saves(ranks, tmp_path):
    def job(rank):
        with (
            Checkpointer(tmp_path / "run", local=tmp_path / f"node-{rank}") as keeper,
            Preemption(keeper, every_steps=3) as preemption,
        ):
            saved = []
            for step in range(2, 11):  # As after a resume, the first step is not 1.
                if preemption.check(step, {"step": step}, save=step in (5, 6, 10), durable=False):
                    saved.append(step)
                keeper.wait()
            return saved, [c.step for c in shardkeep.checkpoints(tmp_path / "run")]

    assert ranks.run(2, job) == [([3, 5, 6, 9, 10], [3, 6, 9])] * 2


@pytest.mark.parametrize("every_steps", [0, -1, 2.5, True])
def test_every_steps_is_a_whole_number_above_0(tmp_path, every_steps):
    with Checkpointer(tmp_path) as keeper, pytest.raises(shardkeep.UsageError, match="every_steps"):
        Preemption(keeper, every_steps=every_steps)


def test_a_notice_after_one_rank_has_finished_lets_the_others_finish(ranks, tmp_path):
    def job(rank):
        with Checkpointer(tmp_path / "run") as keeper, Preemption(keeper) as preemption:
            for step in range(1, 4):
                if (rank, step) == (1, 2):
                    while not (tmp_path / "finished").exists():
                        time.sleep(0.01)
                    signal.raise_signal(signal.SIGTERM)
                preemption.check(step, {})
            (tmp_path / "finished").touch()
        return step

    assert ranks.run(2, job) == [3, 3]


def test_a_check_with_no_news_calls_neither_the_store_nor_a_collective(ranks, tmp_path):
    def job(rank):
        with Checkpointer(tmp_path) as keeper, Preemption(keeper, every_minutes=60) as preemption:
            called = set()
            gc.disable()  # A collection would run the finalizers of earlier tests here.
            sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_filename))
            results = {preemption.check(step, {}) for step in range(100)}
            sys.setprofile(None)
            gc.enable()
        return results, {os.path.basename(name) for name in called}

    for results, files in ranks.run(2, job):
        assert results == {None}
        assert files <= {"preemption.py", "threading.py", "test_preemption.py", "<dynamic-code>"}


def test_a_notice_that_a_dead_rank_cannot_answer_is_an_error_that_names_it(tmp_path):
    def job(rank):
        with Checkpointer(tmp_path, timeout=5) as keeper, Preemption(keeper) as it:
            if rank == 1:
                os._exit(1)
            with pytest.raises(RuntimeError):
                dist.barrier()
            signal.raise_signal(signal.SIGTERM)
            with pytest.raises(shardkeep.RankLostError) as raised:
                it.check(1, {})
        return str(raised.value)

    with Group(2) as group:
        group.run(lambda rank: dist.barrier())
        assert "rank 1" in group.run(job, dead=[1])[0]
    assert shardkeep.checkpoints(tmp_path) == []


def test_a_step_that_is_due_twice_over_is_saved_once_with_its_notes(tmp_path):
    with Checkpointer(tmp_path) as checkpointer, Preemption(checkpointer) as preemption:
        assert preemption.check(1, {"n": 1}) is None
        assert preemption.check(2, {"n": 2}, save=True).result().step == 2
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit, match="143"):
            preemption.check(3, {"n": 3}, save=True, metrics={"loss": 0.5}, metadata={"a": 1})
        found = [(c.step, c.metrics, c.metadata) for c in shardkeep.checkpoints(tmp_path)]
    assert found == [(2, {}, {}), (3, {"loss": 0.5}, {"a": 1})]


def test_an_earlier_save_that_failed_does_not_cost_the_last_one(tmp_path, monkeypatch, caplog):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with Checkpointer(tmp_path) as checkpointer, Preemption(checkpointer) as preemption:
        checkpointer.save(1, {"n": 1}).result()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full_disk)
            assert preemption.check(2, {"n": 2}, save=True).exception()
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            preemption.check(3, {"n": 3})
    assert [c.step for c in shardkeep.checkpoints(tmp_path)] == [1, 3]
    assert "Trying once more" in caplog.text


def test_earlier_handlers_still_run_and_are_put_back(tmp_path):
    heard = []

    def handler(number, frame):
        heard.append(number)

    terminate, original = signal.getsignal(signal.SIGTERM), signal.signal(signal.SIGUSR1, handler)
    try:
        left = until_exit(tmp_path, lambda step: step == 2 and signal.raise_signal(signal.SIGUSR1))
        assert left == (2, 128 + signal.SIGUSR1) and heard == [signal.SIGUSR1]
        assert signal.getsignal(signal.SIGUSR1) is handler
        assert signal.getsignal(signal.SIGTERM) is terminate
    finally:
        signal.signal(signal.SIGUSR1, original)


def test_ctrl_c_can_be_a_notice(tmp_path):
    work = lambda step: signal.raise_signal(signal.SIGINT)  # noqa: E731
    assert until_exit(tmp_path, work, signals=[signal.SIGINT]) == (1, 130)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_still_be_terminated(tmp_path):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with Checkpointer(tmp_path) as checkpointer, Preemption(checkpointer):
        child = context.Process(target=lambda: (ready.set(), time.sleep(60)))
        child.start()
        ready.wait(60)
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("alone", [False, True])
def test_it_takes_its_ranks_from_the_checkpointer(ranks, tmp_path, alone):
    def job(rank):
        group = dist.new_group([0] if alone else [0, 2])
        options = {"collective": False} if alone else {"process_group": group}
        if rank in ([0] if alone else [0, 2]):
            with Checkpointer(tmp_path, timeout=20, **options) as keeper, Preemption(keeper) as it:
                it.check(1, {}, save=True)

    ranks.run(3, job)
    assert shardkeep.checkpoints(tmp_path)[0].world_size == (1 if alone else 2)


def test_off_the_main_thread_only_the_clock_is_available(tmp_path):
    with Checkpointer(tmp_path) as checkpointer, ThreadPoolExecutor(1) as thread:
        with pytest.raises(shardkeep.UsageError, match=r"signals=\(\)"):
            thread.submit(Preemption, checkpointer).result()
        with thread.submit(Preemption, checkpointer, every_minutes=1e-3, signals=()).result() as it:
            step = next(step for step in itertools.count() if it.check(step, {}))
    assert [c.step for c in shardkeep.checkpoints(tmp_path)] == [step]


@pytest.mark.parametrize(
    "options",
    [
        {"every_minutes": 0},
        {"every_minutes": "5"},
        {"every_minutes": float("nan")},
        {"signals": [signal.SIGUSR1, signal.SIGKILL]},
        {"signals": signal.SIGTERM},
    ],
)
def test_bad_options_are_refused_and_leave_no_handler(tmp_path, options):
    before = signal.getsignal(signal.SIGUSR1)
    with Checkpointer(tmp_path) as checkpointer, pytest.raises(shardkeep.UsageError):
        Preemption(checkpointer, **options)
    assert signal.getsignal(signal.SIGUSR1) is before


def test_a_closed_preemption_refuses_to_check(tmp_path):
    with Checkpointer(tmp_path) as checkpointer:
        preemption = Preemption(checkpointer)
        preemption.close()
        preemption.close()
        with pytest.raises(shardkeep.UsageError, match="closed"):
            preemption.check(1, {})
