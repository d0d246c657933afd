"""What an outage of the store costs a job with `max_failures`, and what a copy costs."""

import contextlib
import logging
import signal
import subprocess
import sys
import time
import warnings

import fsspec
import psutil
import torch

import shardkeep
from benchmarks.timing import table, target
from harness import s3

STEP_SECONDS = 0.05
STEPS_BETWEEN_SAVES = 40
INTERVALS = 20


class _Server:
    """A MinIO that can be stopped and frozen."""

    def __init__(self, options):
        port = options["endpoint_url"].rpartition(":")[2]
        children = psutil.Process().children()
        (self._process,) = [it for it in children if it.cmdline()[-2:-1] == [f"127.0.0.1:{port}"]]
        self._command, self._environment = self._process.cmdline(), self._process.environ()
        self._restarted = []

    @contextlib.contextmanager
    def stopped(self):
        self._process.kill()
        yield
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = psutil.Popen(self._command, env=self._environment, **quiet)
        self._restarted.append(self._process)

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        yield
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        for process in self._restarted:
            process.kill()
            process.wait()


def _train(job, state, first, intervals):
    """The share of the time that went to `save`, and the futures. A step only sleeps."""
    began, paused, futures = time.perf_counter(), 0.0, []
    for step in range(first, first + intervals):
        time.sleep(STEP_SECONDS * STEPS_BETWEEN_SAVES)
        state["weights"][0] = step
        pausing = time.perf_counter()
        futures.append(job.save(step, state))
        paused += time.perf_counter() - pausing
    return paused / (time.perf_counter() - began), futures


def outage(folder, count):
    assert s3.minio(), "This needs MinIO: run `make minio`."
    rows, targets, state = [], [], {"weights": torch.randn(8 << 20)}
    logging.getLogger("shardkeep").disabled = True
    with s3.serve(folder) as options, contextlib.closing(_Server(options)) as server:
        fsspec.filesystem("s3", **options).mkdir("bench")
        for timeout in (300, 10):
            root, step = f"s3://bench/{timeout}", 0
            limits = {"keep_last": 2, "max_failures": INTERVALS, "timeout": timeout}
            with (
                warnings.catch_warnings(),
                shardkeep.Checkpointer(root, storage_options=options, **limits) as job,
            ):
                warnings.simplefilter("ignore")
                _train(job, state, step, 3)
                for name in ("stopped", "frozen"):
                    job.wait()
                    with getattr(server, name)():
                        lost, _ = _train(job, state, step := step + 100, INTERVALS)
                    _, after = _train(job, state, step := step + 100, 8)
                    job.wait()
                    missed = [future.exception() is None for future in after].index(True)
                    assert shardkeep.load(root, storage_options=options)["weights"][0] == step + 7
                    rows.append([name, timeout, f"{lost:.1%}", missed])
                    targets.append(target(f"MinIO {name}, timeout={timeout}", lost * 100, 5, "%"))
    logging.getLogger("shardkeep").disabled = False
    table(
        f"MinIO is away for {INTERVALS} intervals of {STEP_SECONDS * STEPS_BETWEEN_SAVES:g} s",
        ["MinIO is", "timeout", "Training time lost", "Saves missed after its return"],
        rows,
    )
    return targets


_COPY = """
import ast, re, sys, time
import fsspec, shardkeep, shardkeep.offline.copying
def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
options = ast.literal_eval(sys.argv[3])
fsspec.filesystem("s3", **options).ls("bench")
before, began = kilobytes("VmRSS"), time.perf_counter()
shardkeep.copy(sys.argv[1], sys.argv[2], storage_options=options)
print(time.perf_counter() - began, (kilobytes("VmHWM") - before) / 1024)
"""


def copy(folder, count):
    saved = shardkeep.save({"weights": torch.randn(3 << 27)}, folder / "run")
    ways = {
        "Disk to disk": (saved.path, folder / "fork"),
        "Disk to MinIO": (saved.path, "s3://bench/backup"),
        "MinIO to MinIO": ("s3://bench/backup", "s3://bench/second"),
        "MinIO to disk": ("s3://bench/backup", folder / "back"),
    }
    figures = {}
    with s3.serve(folder / "s3") as options:
        fsspec.filesystem("s3", **options).mkdir("bench")
        for name, ends in ways.items():
            words = [sys.executable, "-c", _COPY, *map(str, ends), repr(options)]
            figures[name] = [*map(float, subprocess.check_output(words).split())]
    table(
        f"A copy of {saved.nbytes / 1e9:.2f} GB",
        ["Way", "Seconds", "Memory (MiB)"],
        [[name, f"{seconds:.1f}", f"{memory:.0f}"] for name, (seconds, memory) in figures.items()],
    )
    return [target("A copy's memory", max(it for _, it in figures.values()), 256, " MiB")]
