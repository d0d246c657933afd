"""A loader's workers outlive the signal for a preemption, and never their rank."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import shardkeep
from harness import loopback, torchrun

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("loading_job.py")


def run(*arguments):
    """In a process group of its own, which the job may signal."""
    options = {"env": torchrun.environment(), "start_new_session": True, "timeout": 300}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


def wait_for_end(worker):
    """`is_running` tells the worker from a later process with the same id."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)


@pytest.mark.parametrize(("method", "first"), [("fork", "preemption"), ("spawn", "loader")])
def test_a_signal_through_torchrun_is_followed_by_a_save(tmp_path, method, first):
    arguments = JOB, tmp_path, method, "torch", first, "training"
    with torchrun.node(loopback.free_port(), *arguments, ranks=1) as agent:
        agent.wait_for("Signal me")
        worker = psutil.Process(int((tmp_path / "worker").read_text()))
        agent.process.send_signal(signal.SIGTERM)
        agent.wait()
        assert "DataLoader worker" not in agent.output
    assert shardkeep.load(tmp_path / "run")["batch"].tolist() == [13]
    wait_for_end(worker)


@pytest.mark.parametrize(
    ("method", "library", "first"),
    [
        ("fork", "torchdata", "loader"),
        ("spawn", "torch", "preemption"),
        ("forkserver", "torch", "loader"),
    ],
)
def test_a_signal_while_the_workers_start_is_followed_by_a_save(tmp_path, method, library, first):
    ended = run(JOB, tmp_path, method, library, first, "starting")
    assert ended.returncode == 128 + signal.SIGTERM and "Traceback" not in ended.stderr, (
        ended.stderr
    )
    assert shardkeep.load(tmp_path / "run")["batch"].tolist() == [0]


STUCK = """
import multiprocessing, os, signal, sys, time, torch, shardkeep.launch.preemption

def stuck(batch):
    is_stuck.set()
    time.sleep(10_000)

is_stuck = multiprocessing.get_context("fork").Event()
options = {"num_workers": 2, "collate_fn": stuck, "multiprocessing_context": "fork"}
batches = iter(torch.utils.data.DataLoader(range(9), **options))
is_stuck.wait()
if sys.argv[1] == "signal":
    os.killpg(0, signal.SIGTERM)
"""


@pytest.mark.parametrize(("ending", "status"), [("exit", 0), ("signal", -signal.SIGTERM)])
def test_workers_that_are_stuck_end_with_their_rank(ending, status):
    ended = run("-c", STUCK, ending)  # It reads the pipes until the workers have closed them too.
    assert (ended.returncode, ended.stderr) == (status, "")


PIPED = """
import os, signal, subprocess, sys, torch, shardkeep
from shardkeep.launch.preemption import Preemption

class Piped(torch.utils.data.IterableDataset):
    def __iter__(self):
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen("cat", **options) as program:
            while True:
                program.stdin.write(b"x")
                yield ord(program.stdout.read(1))

if __name__ == "__main__":
    _, root, method = sys.argv
    loader = torch.utils.data.DataLoader(Piped(), num_workers=2, multiprocessing_context=method)
    with shardkeep.Checkpointer(root) as checkpointer, Preemption(checkpointer) as preemption:
        for step, batch in enumerate(loader):
            if step == 3:
                os.killpg(0, signal.SIGTERM)
            if step > 20:  # More than has been prefetched.
                preemption.check(step, {"batch": batch})
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_program_that_a_dataset_runs_outlives_the_signal(tmp_path, method):
    (tmp_path / "job.py").write_text(PIPED)
    ended = run(tmp_path / "job.py", tmp_path / "run", method)
    assert ended.returncode == 128 + signal.SIGTERM, ended.stderr
    assert shardkeep.load(tmp_path / "run")["batch"].tolist() == [ord("x")]


ORPHANS = """
import ctypes, multiprocessing, os, signal, subprocess, sys, torch, shardkeep.launch.preemption

def run_a_program(batch):
    subprocess.Popen(["sleep", "400"])
    has_begun.release()
    if ending == "SIGKILL":
        ctypes.PyDLL(None).sleep(400)  # It holds the GIL.

ending, has_begun = sys.argv[1], multiprocessing.get_context("fork").Semaphore(0)
options = {"num_workers": 2, "collate_fn": run_a_program, "multiprocessing_context": "fork"}
reader, writer = os.pipe()
os.dup2(writer, 1)
batches = iter(torch.utils.data.DataLoader(range(2), **options))
os.dup2(2, 1), os.close(writer)
has_begun.acquire(), has_begun.acquire()
if ending == "epoch":
    list(batches)
else:
    os.killpg(0, getattr(signal, ending))
os.read(reader, 1)  # It returns once the workers and their programs have ended.
"""


@pytest.mark.parametrize(("ending", "status"), [("epoch", 0), ("SIGINT", -2), ("SIGKILL", -9)])
def test_such_programs_end_with_their_worker(ending, status):
    assert run("-c", ORPHANS, ending).returncode == status  # They too have the pipe of stderr.


DETACHED = """
import os, subprocess, torch, shardkeep.launch.preemption

def detach(worker):
    [os.setsid, os.setpgrp, lambda: os.setpgid(0, 0)][worker]()

def lead_groups(batch):
    with subprocess.Popen("cat", stdin=subprocess.PIPE, preexec_fn=os.setsid) as program:
        return all(os.getpgid(it) == it for it in (os.getpid(), program.pid))

options = {"num_workers": 3, "collate_fn": lead_groups, "multiprocessing_context": "fork"}
print(*torch.utils.data.DataLoader(range(3), worker_init_fn=detach, **options))
"""


def test_a_worker_and_its_programs_may_ask_for_groups_of_their_own():
    assert run("-c", DETACHED).stdout.split() == ["True"] * 3


OTHERS = """
import multiprocessing, signal, subprocess, torch, shardkeep.launch.preemption

def run_a_program(batch):
    with subprocess.Popen(["sleep", "10000"]) as program:
        program.terminate()
    return program.returncode

options = {"num_workers": 1, "collate_fn": run_a_program, "multiprocessing_context": "fork"}
print(*torch.utils.data.DataLoader(range(1), **options))
for method in ("fork", "spawn", "forkserver"):
    child = multiprocessing.get_context(method).Process(target=signal.pause)
    child.start()
    child.terminate()
    child.join()
    print(child.exitcode)
"""


def test_other_processes_can_still_be_terminated():
    assert run("-c", OTHERS).stdout.split() == ["-15"] * 4


LATE = """
import sys, torch, shardkeep
batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
from shardkeep.launch.preemption import Preemption
with shardkeep.Checkpointer(sys.argv[1]) as checkpointer:
    Preemption(checkpointer).close()
    del batches
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    Preemption(checkpointer).close()
"""


def test_workers_from_before_the_import_are_a_warning(tmp_path):
    ended = run("-Walways::UserWarning", "-c", LATE, os.fspath(tmp_path))
    assert ended.returncode == 0 and ended.stderr.count("at the top of the script") == 1
