"""Jobs of forked ranks that save at every step, and the journal of what they were told."""

import contextlib
import datetime
import multiprocessing
import os
import signal
import socket
import time
import traceback
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.chaos.subjects import whole_state

PATIENCE = 90
FORK = multiprocessing.get_context("fork")


class Hang(Exception):
    """A job neither went on nor ended."""


class Event(NamedTuple):
    kind: str
    job: int
    step: int
    time: float


class Journal:
    """One file that all ranks append to, so that its order is the order of events."""

    def __init__(self, path):
        self._path = path
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(self, kind, job, step=0):
        os.write(self._file, f"{kind} {job} {step} {time.monotonic()}\n".encode())

    def events(self):
        lines = [line.split() for line in self._path.read_text().split("\n")[:-1]]
        return [Event(kind, int(job), int(step), float(at)) for kind, job, step, at in lines]

    def last(self, kind, job):
        return max((e.step for e in self.events() if e[:2] == (kind, job)), default=0)


class Job:
    """Saves from step `first` until it is told to stop or fails. Rank 0 hosts the Store."""

    def __init__(self, subject, journal, number, size, *, first=1, steps=1 << 19):
        self.number = number
        self._subject = subject
        self._journal = journal
        self._first = first
        self._last = FORK.RawValue("i", first + steps - 1)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.ranks = [
                FORK.Process(target=self._run, args=(rank, size, listener)) for rank in range(size)
            ]
            for process in self.ranks:
                process.start()

    def _run(self, rank, size, listener):
        port, limit = listener.getsockname()[1], datetime.timedelta(seconds=2 * PATIENCE)
        hosting = {"master_listen_fd": listener.detach()} if rank == 0 else {}
        listener.close()
        try:
            store = dist.TCPStore("127.0.0.1", port, size, rank == 0, limit, **hosting)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
            self._train()
        except BaseException as error:  # DCP's own error is not an Exception.
            self._journal.note(type(error).__name__, self.number)
            traceback.print_exc()
        os._exit(0)

    def _train(self):
        note, step = self._journal.note, self._first
        with self._subject.saving(resume=self._first > 1) as save:
            while True:
                last = torch.tensor(self._last.value)
                dist.all_reduce(last, dist.ReduceOp.MIN)
                if step > last:
                    return
                note("begun", self.number, step)
                state = whole_state(self.number, step)
                save(step, state, lambda step=step: note("saved", self.number, step))
                step += 1

    def alive(self):
        return any(process.is_alive() for process in self.ranks)

    def wait_for(self, step):
        """Return once that step or a later one is acknowledged, or the job has ended."""
        give_up = time.monotonic() + PATIENCE
        while self._journal.last("saved", self.number) < step and self.alive():
            if time.monotonic() > give_up:
                raise Hang
            time.sleep(0.004)

    def run_to_a_random_instant(self, random):
        self.wait_for(random.randint(2, 4))
        times = {e.step: e.time for e in self._journal.events() if e[:2] == ("saved", self.number)}
        if len(times) > 1:
            pace = (max(times.values()) - min(times.values())) / (len(times) - 1)
            time.sleep(random.uniform(0, 2 * pace))

    def signal(self, number, ranks=None):
        for rank, process in enumerate(self.ranks):
            if (ranks is None or rank in ranks) and process.is_alive():
                os.kill(process.pid, number)

    def stop_after(self, steps):
        self._last.value = self._journal.last("begun", self.number) + steps

    def join(self):
        give_up = time.monotonic() + PATIENCE
        for process in self.ranks:
            process.join(max(0, give_up - time.monotonic()))
        if self.alive():
            raise Hang


def end_group(process):
    """Kill a process that leads a group, and all in that group."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()
