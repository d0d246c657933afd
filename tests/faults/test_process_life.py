"""Forks, interrupts and exits with a save in flight."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
import torch

import shardkeep
from tests.support import faults
from tests.support.faults import restored, state_of, steps_in

PRELUDE = """
import atexit, sys, threading, time
import shardkeep
from tests.support import faults

root = sys.argv[1]

def once_the_script_has_ended(then):
    def through(name, path, act):
        if faults.shard_sync(name, path):
            ended.wait()
            time.sleep(0.5)
            return then(act)
        return act()
    patch = faults.system_calls(through)
    patch.__enter__()
    atexit.register(patch.__exit__, None, None, None)

ended = threading.Event()
"""


def run_script(body, root):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(body), str(root)]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )


def test_a_script_that_ends_without_close_commits_on_disk_and_on_s3(tmp_path, bucket):
    url, options = bucket
    script = f"""
        once_the_script_has_ended(lambda act: act())
        shardkeep.Checkpointer(root).save(1, faults.state_of(1))
        shardkeep.Checkpointer({url!r}, storage_options={options!r}).save(2, faults.state_of(2))
        ended.set()
    """
    result = run_script(script, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert restored(tmp_path) == (1, 1)
    assert restored(url, storage_options=options) == (1, 2)


def test_the_failure_of_a_last_save_is_reported_without_close(tmp_path):
    script = """
        once_the_script_has_ended(lambda act: faults.refuse())
        shardkeep.Checkpointer(root).save(1, faults.state_of(1))
        log = open(f"{root}/log", "w")
        log.write("never flushed by the script")
        ended.set()
    """
    result = run_script(script, tmp_path)
    assert result.returncode == 1 and "The last save to" in result.stderr
    assert "EIO" in result.stderr and steps_in(tmp_path) == []
    assert (tmp_path / "log").read_text() == "never flushed by the script"


def test_a_forked_child_whose_last_save_fails_does_not_exit_with_0(tmp_path):
    script = """
        import multiprocessing

        def child(name):
            if name == "fails":
                once_the_script_has_ended(lambda act: faults.refuse())
            shardkeep.Checkpointer(f"{root}/{name}").save(1, faults.state_of(1))
            ended.set()

        for name in ("fails", "commits"):
            process = multiprocessing.get_context("fork").Process(target=child, args=(name,))
            process.start()
            process.join()
            print(process.exitcode)
    """
    result = run_script(script, tmp_path)
    assert result.stdout.split() == ["1", "0"] and "The last save to" in result.stderr
    assert steps_in(tmp_path / "commits") == [1]


def test_a_script_that_ends_on_an_error_flushes_its_fast_save(tmp_path):
    script = """
        job = shardkeep.Checkpointer(f"{root}/run", local=f"{root}/local")
        for step in (1, 2, 3):
            job.save(step, faults.state_of(step), durable=False)
        raise MemoryError
    """
    assert run_script(script, tmp_path).returncode == 1 and steps_in(tmp_path / "run") == [1, 3]


def test_a_script_that_opens_its_root_twice_and_closes_neither_succeeds(tmp_path):
    script = """
        for first in (1, 3):
            job = shardkeep.Checkpointer(f"{root}/run", local=f"{root}/local")
            job.resume(faults.blank())
            for step in (first, first + 1):
                job.save(step, faults.state_of(step), durable=False).result()
    """
    assert run_script(script, tmp_path).returncode == 0
    assert steps_in(tmp_path / "run")[-1] == 4


def test_ctrl_c_during_close_still_commits(tmp_path):
    script = """
        import os, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        once_the_script_has_ended(
            lambda act: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.5), act())
        )
        with shardkeep.Checkpointer(root) as checkpointer:
            checkpointer.save(1, faults.state_of(1))
            ended.set()
    """
    result = run_script(script, tmp_path)
    assert result.returncode != 0 and "KeyboardInterrupt" in result.stderr
    assert restored(tmp_path) == (1, 1)


@pytest.mark.parametrize("leaving", [None, SystemExit(0), SystemExit()])
def test_with_does_not_report_success_over_a_failed_save(tmp_path, leaving):
    with (
        faults.system_calls(faults.failing(faults.shard_sync)),
        pytest.raises(shardkeep.StorageError),
        shardkeep.Checkpointer(tmp_path) as checkpointer,
    ):
        checkpointer.save(1, state_of(1))
        if leaving:
            raise leaving


def test_an_error_in_the_body_is_not_hidden_by_a_failed_save(tmp_path, caplog):
    with (
        faults.system_calls(faults.failing(faults.shard_sync)),
        pytest.raises(ZeroDivisionError),
        shardkeep.Checkpointer(tmp_path) as checkpointer,
    ):
        checkpointer.save(1, state_of(1))
        raise ZeroDivisionError
    assert "EIO" in caplog.text


def test_a_save_made_in_answer_to_ctrl_c_goes_ahead(tmp_path):
    sent, interrupted = threading.Lock(), threading.Event()

    def interrupt(name, path, act):
        if name == "pwrite" and ".shard" in path:
            if sent.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(60)
        return act()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        faults.system_calls(interrupt),
        shardkeep.Checkpointer(tmp_path, staging_bytes=4096) as checkpointer,
    ):
        with pytest.raises(KeyboardInterrupt):
            checkpointer.save(1, state_of(1))
        interrupted.set()
        checkpointer.save(2, state_of(2))
    signal.signal(signal.SIGINT, before)
    assert steps_in(tmp_path) == [2] and len(faults.attempts_in(tmp_path)) == 1


def test_data_loader_workers_forked_during_a_save_disturb_nothing(ranks, tmp_path):
    def job(rank):
        def collate(batch):
            checkpointer.close()  # As the end of a `with` would, in a child that runs on.
            return batch[0], type(faults.outcome(checkpointer.save, 9, {})).__name__

        gate = faults.Gate(faults.shard_sync)
        with faults.system_calls(gate), shardkeep.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(1, state_of(1))
            gate.reached.wait()
            loader = torch.utils.data.DataLoader(
                range(4), num_workers=2, collate_fn=collate, multiprocessing_context="fork"
            )
            batches = list(loader)
            gate.opened.set()
            checkpointer.save(2, state_of(2))
        return batches

    assert ranks.run(2, job) == [[(n, "UsageError") for n in range(4)]] * 2
    assert [restored(tmp_path, step=step) for step in (1, 2)] == [(1, 1), (1, 2)]
