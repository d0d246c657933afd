"""A job of forked ranks on the nodes. It resumes, reports what it got, and saves at every step."""

import dataclasses
import datetime
import faulthandler
import functools
import gc
import os
import signal
import socket
import time
import traceback
import warnings

import torch
import torch.distributed as dist

import shardkeep
from tests.chaos.jobs import FORK, PATIENCE, Hang
from tests.chaos.nodes import reference
from tests.chaos.nodes.journal import of

FOR_EVER = 1 << 30
POLL = 0.02


class Failure(Exception):
    """A job did what no fault excuses. The argument is the outcome of the trial."""


class PeerLost(Exception):
    """The training's own collective failed."""


@dataclasses.dataclass(frozen=True)
class Plan:
    nodes: tuple[int, ...]
    """The node of each rank."""
    rows: int
    timeout: float
    durable_every: int = FOR_EVER
    max_failures: int = 0
    has_local: bool = True
    has_collective: bool = True
    """Whether each step has an all-reduce, as training does. Only such a job can be closed."""
    alters: bool = False
    """Whether the last rank saves one wrong number, which the judge must notice."""


def as_state(parts, rank, plan):
    """The state shares the memory of the arrays."""
    first_row = reference.share(plan.rows, rank, len(plan.nodes)).start
    piece, whole = torch.from_numpy(parts["sharded"]), (plan.rows, reference.COLUMNS)
    return parts | {
        "sharded": shardkeep.Sharded(piece, whole, (first_row, 0)),
        "replicated": torch.from_numpy(parts["replicated"]),
        "bias": torch.from_numpy(parts["bias"]),
        "own_noise": shardkeep.PerRank(torch.from_numpy(parts["own_noise"]), reshard="reset"),
        "own_position": shardkeep.PerRank(parts["own_position"], reshard="reset"),
    }


class Job:
    """After its resume, a job makes only as many saves as it has been allowed."""

    def __init__(self, cluster, journal, number, plan):
        self.number = number
        self.plan = plan
        self._cluster = cluster
        self._journal = journal
        self._allowed = FORK.RawValue("i", 0)
        self._closes = FORK.RawValue("i", 0)
        self._step_seconds = FORK.RawValue("d", 0)
        self._killed = set()
        journal.note("started", number, commits=cluster.root.commits(), **dataclasses.asdict(plan))
        self._port = FORK.RawValue("i", 0)
        self.ranks = [FORK.Process(target=self._run, args=(r,)) for r in range(len(plan.nodes))]
        for process in self.ranks:
            process.start()

    # What a rank does.

    def _run(self, rank):
        note = functools.partial(self._journal.note, job=self.number, rank=rank)
        gc.disable()  # A rank is short-lived, and a collection copies pages of its parent.
        faulthandler.enable()
        faulthandler.register(signal.SIGUSR1)
        try:
            self._cluster.enter(self.plan.nodes[rank])
            self._join_group(rank)
            self._train(rank, note)
            note("ended", error=None)
        except BaseException as error:
            is_expected = isinstance(error, shardkeep.CheckpointError | PeerLost)
            note("ended", error=type(error).__name__, text=str(error), is_expected=is_expected)
            if not is_expected:
                traceback.print_exc()
        os._exit(0)

    def _join_group(self, rank):
        """Rank 0 hosts the Store."""
        host, size = self._cluster.address(self.plan.nodes[0]), len(self.plan.nodes)
        limit, hosting = datetime.timedelta(seconds=2 * PATIENCE), {}
        if rank == 0:
            listener = socket.create_server((host, 0))
            self._port.value = listener.getsockname()[1]
            hosting = {"master_listen_fd": listener.detach()}
        while not self._port.value:
            time.sleep(POLL)
        store = dist.TCPStore(host, self._port.value, size, rank == 0, limit, **hosting)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)

    def _train(self, rank, note):
        plan, heard = self.plan, []

        def hear(message, category, *_):
            if category is shardkeep.CheckpointWarning:
                heard.append(str(message))
                note("warned", text=str(message))

        warnings.simplefilter("always", shardkeep.CheckpointWarning)
        warnings.showwarning = hear
        tier = {"local": self._cluster.local(plan.nodes[rank])} if plan.has_local else {}
        with shardkeep.Checkpointer(
            self._cluster.root.url,
            keep_last=2,
            timeout=plan.timeout,
            max_failures=plan.max_failures,
            storage_options=self._cluster.root.options,
            **tier,
        ) as checkpointer:
            heard.clear()
            parts = reference.values(0, 0, rank, len(plan.nodes), plan.rows)
            state = as_state(parts, rank, plan)
            resumed = checkpointer.resume(state)
            parts |= {name: state[name] for name in ("stamp", "plain")}
            parts["own_position"] = state["own_position"].value
            found = {"stamp": parts["stamp"], "digests": reference.digests(parts)}
            step, path = (resumed.step, resumed.path) if resumed else (None, None)
            note("resumed", step=step, path=path, warnings=heard, **found)
            count = 1
            while self._goes_on(count):
                durable = count % plan.durable_every == 0 or not plan.has_local
                self._save(checkpointer, (step or 0) + count, durable, rank, note)
                count += 1

    def _goes_on(self, count):
        while count > self._allowed.value and not self._closes.value:
            time.sleep(POLL)
        time.sleep(self._step_seconds.value)
        closes = torch.tensor(self._closes.value)
        if self.plan.has_collective:
            try:
                dist.all_reduce(closes)
            except RuntimeError as error:
                raise PeerLost from error
        return not closes

    def _save(self, checkpointer, step, durable, rank, note):
        def acknowledge(future):
            if error := future.exception():
                note("unsaved", step=step, error=type(error).__name__, text=str(error))
            else:
                note("saved", step=step, durable=durable, path=future.result().path)

        size = len(self.plan.nodes)
        parts = reference.values(self.number, step, rank, size, self.plan.rows)
        if self.plan.alters and rank == size - 1:
            parts["sharded"].view("u4")[-1, -1] ^= 1
        note("begun", step=step)
        state = as_state(parts, rank, self.plan)
        checkpointer.save(step, state, durable=durable).add_done_callback(acknowledge)
        for name in ("sharded", "replicated", "bias", "own_noise"):
            parts[name].fill(0)  # As training would, while the save is in flight.

    # What the trial does.

    def events(self, kind):
        return of(self._journal.events(self.number), kind)

    def saves(self):
        """The number of saves that some rank has seen acknowledged."""
        return len({event.step for event in self.events("saved")})

    def allow(self, saves=FOR_EVER, step_seconds=0.0):
        self._step_seconds.value = step_seconds
        self._allowed.value = saves

    def alive(self):
        return any(process.is_alive() for process in self.ranks)

    def wait_until(self, condition, seconds=None):
        """Return whether it came to hold before the job ended, and within `seconds` if given."""
        give_up = time.monotonic() + (PATIENCE if seconds is None else seconds)
        while self.alive() and not condition():
            if time.monotonic() > give_up:
                if seconds is not None:
                    return False
                self.signal(signal.SIGUSR1)  # Each rank prints its stacks.
                time.sleep(1)
                raise Hang
            time.sleep(POLL)
        return condition()

    def wait_for_resume(self):
        return self.wait_until(lambda: len(self.events("resumed")) == len(self.ranks))

    def wait_for_saves(self, count):
        return self.wait_until(lambda: self.saves() >= count)

    def signal(self, number, ranks=None):
        for rank, process in enumerate(self.ranks):
            if (ranks is None or rank in ranks) and process.is_alive():
                os.kill(process.pid, number)
                if number == signal.SIGKILL:
                    self._killed.add(rank)

    def freeze(self):
        self.signal(signal.SIGSTOP)
        for process in self.ranks:
            if process.is_alive():
                os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def kill(self, ranks=None):
        self.signal(signal.SIGKILL, ranks)
        for rank in list(self._killed):
            self.ranks[rank].join()

    def close(self):
        self._closes.value = 1
        return self.join()

    def join(self):
        """Wait for the ranks to end by themselves, and return the names of their errors."""
        self.wait_until(lambda: False)
        errors = [event for event in self.events("ended") if event.error]
        died = {rank for rank, process in enumerate(self.ranks) if process.exitcode}
        if died - self._killed or not all(event.is_expected for event in errors):
            raise Failure("CRASH")
        return {event.error for event in errors}
