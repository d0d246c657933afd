"""One trial: jobs run, a fault strikes, and a reader is judged by what the jobs were told."""

import contextlib
import signal
import time
import uuid
import warnings

import torch

from harness import s3
from shardkeep import CheckpointWarning
from tests.chaos import namespaces
from tests.chaos.jobs import Hang, Job, Journal
from tests.chaos.subjects import TIMEOUT, whole_state

EXACT, FELL_BACK = "exact", "fell back"
UNREADABLE, STALE, WRONG, HANG = "unreadable", "silently stale", "silently wrong", "hang"
ABANDONED = "abandoned"
"""What came back is a save that a later job had gone back behind."""
NOT_RUN = "not run"
"""Nothing was acknowledged before the fault, or the fault could not be set up."""


class Trial:
    def __init__(self, kind, folder, random, s3_options):
        self.random = random
        self.root = folder / "root"
        self.root.mkdir()
        self.subject = kind(str(self.root))
        self.journal = Journal(folder / "journal")
        self.s3_options = s3_options
        self.damaged = False
        self.successor = None
        self.abandoned = set()

    def start(self, number=1, **options):
        return Job(self.subject, self.journal, number, self.random.choice((2, 2, 3)), **options)

    def run(self, fault):
        try:
            return fault(self) or self.judge()
        except Hang:
            return HANG

    def judge(self):
        events = self.journal.events()
        if not any(event.kind == "saved" for event in events):
            return NOT_RUN
        state = whole_state(0, 0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.subject.restore(state)
            except BaseException:
                return UNREADABLE
        job, step = state["stamp"].tolist() if "stamp" in state else (0, 0)
        if ("begun", job, step) not in [event[:3] for event in events]:
            return WRONG
        expected = whole_state(job, step)
        if state.keys() != expected.keys() or not all(
            torch.equal(state[name], tensor) for name, tensor in expected.items()
        ):
            return WRONG
        if (job, step) in self.abandoned:
            return ABANDONED
        if not self._is_outdated(events, job, step):
            return EXACT
        warned = any(warning.category is CheckpointWarning for warning in caught)
        return FELL_BACK if warned and self.damaged else STALE

    def _is_outdated(self, events, job, step):
        """Whether a save was acknowledged that is later in its job, or began after this ended."""
        saved = {event[1:3] for event in events if event.kind == "saved"}
        if any(j == job and s > step for j, s in saved):
            return True
        if job != self.successor and any(j == self.successor for j, _ in saved):
            return True
        order = [event[:3] for event in events]
        if (job, step) not in saved:
            return False
        ended = order.index(("saved", job, step))
        return any(order.index(("begun", *other)) > ended for other in saved if other[0] != job)


def kill(trial):
    """SIGKILL one rank, which may be the coordinator. The others must end by themselves."""
    job = trial.start()
    job.run_to_a_random_instant(trial.random)
    job.signal(signal.SIGKILL, [trial.random.randrange(len(job.ranks))])
    job.join()


def two_jobs(trial):
    for job in [trial.start(number, steps=5) for number in (1, 2)]:
        job.join()


def zombie(trial):
    """A job is paused, its successor resumes and goes on, and then it wakes."""
    paused = trial.start()
    paused.run_to_a_random_instant(trial.random)
    paused.signal(signal.SIGSTOP)
    first = trial.journal.last("saved", 1) + 1
    successor = trial.start(2, first=first, steps=trial.random.randint(1, 4))
    trial.successor = successor.number
    successor.wait_for(first)
    paused.stop_after(2)
    paused.signal(signal.SIGCONT)
    paused.join()
    successor.join()


def _damage(trial, change):
    trial.start(steps=3).join()
    if trial.journal.last("saved", 1) < 3:
        return NOT_RUN
    return _damage_newest(trial, change)


def _damage_newest(trial, change):
    files = trial.subject.newest_files()
    # Half of the time any byte is as likely as another, and half of the time any file.
    weights = trial.random.choice([None, [file.stat().st_size for file in files]])
    file = trial.random.choices(files, weights)[0]
    data = bytearray(file.read_bytes())
    change(data, trial.random.randrange(len(data)))
    file.write_bytes(data)
    trial.damaged = True
    return None


def _flip(trial):
    def flip(data, at):
        data[at] ^= 1 << trial.random.randrange(8)

    return flip


def flipped_bit(trial):
    return _damage(trial, _flip(trial))


def rollback(trial):
    """A job goes back two steps, and is killed soon after it has saved. Then a bit flips."""
    trial.subject.keep_last = 3
    trial.start(steps=3).join()
    trial.subject.resume_step, trial.abandoned = 1, {(1, 2), (1, 3)}
    job = trial.start(2, first=2, steps=trial.random.randint(1, 3))
    trial.successor = job.number
    job.wait_for(2)
    time.sleep(trial.random.uniform(0, 0.03))
    job.signal(signal.SIGKILL)
    job.join()
    if trial.journal.last("saved", 2) < 2:
        return NOT_RUN
    # The damaged commit may be one that was never acknowledged. Its parent must then come back.
    outcome = _damage_newest(trial, _flip(trial)) or trial.judge()
    return FELL_BACK if outcome == EXACT else outcome


def truncation(trial):
    return _damage(trial, lambda data, at: data.__delitem__(slice(at, None)))


def full_disk(trial):
    """The root is a small file system, and another program takes whatever comes free on it."""
    if not _mount_small_disk(trial.root):
        return NOT_RUN
    job = trial.start()
    job.run_to_a_random_instant(trial.random)
    job.stop_after(3)
    with open(trial.root / "filler", "wb", buffering=0) as filler:
        give_up = time.monotonic() + 2 * TIMEOUT
        while job.alive() and time.monotonic() < give_up:
            with contextlib.suppress(OSError):
                filler.write(bytes(16 << 20))
            time.sleep(0.002)
    job.join()
    return None


def _mount_small_disk(folder):
    """A tmpfs that only this process and its children see. It needs Linux, but no privilege."""
    if not namespaces.are_allowed():
        return False
    namespaces.own_mounts()
    namespaces.mount_tmpfs(folder, 8 << 20)
    return True


def _on_s3(trial, fault, lasts):
    """After the fault has lasted a while the store is well again, and the job must save again."""
    proxy = s3.Proxy(trial.s3_options)
    proxy.options["use_listings_cache"] = trial.s3_options["use_listings_cache"] = False
    trial.subject.root, trial.subject.options = f"s3://{uuid.uuid4().hex}/root", proxy.options
    job = trial.start()  # Forked before this process has any thread.
    trial.subject.options = trial.s3_options
    with proxy:
        job.run_to_a_random_instant(trial.random)
        proxy.fault = lambda method, path: fault()
        give_up = time.monotonic() + lasts
        while job.alive() and (time.monotonic() < give_up or not proxy.injected):
            time.sleep(0.05)
        # Half of the jobs die with the fault still on, so that no later save covers its traces.
        if trial.random.random() < 0.5:
            job.signal(signal.SIGKILL)
        proxy.fault = lambda method, path: None
        job.wait_for(trial.journal.last("begun", 1) + 1)
        job.stop_after(0)
        job.join()
    return None if proxy.injected else NOT_RUN


def s3_errors(trial):
    return _on_s3(trial, lambda: trial.random.choice([500, 503, "drop", *[None] * 5]), 2)


def s3_lost_replies(trial):
    return _on_s3(trial, lambda: trial.random.choice(["lose", None, None]), 2)


def s3_outage(trial):
    """Every request is cut off, or left without an answer, for up to twice the timeout."""
    silence = trial.random.choice([0, 2 * TIMEOUT])
    return _on_s3(
        trial, lambda: time.sleep(silence) or "drop", trial.random.uniform(0.2, 2 * TIMEOUT)
    )


ON_DISK = [kill, two_jobs, zombie, flipped_bit, truncation, full_disk]
OURS_ON_DISK = [rollback]
"""The other ways to checkpoint have no notion of going back."""
ON_S3 = [s3_errors, s3_lost_replies, s3_outage]
