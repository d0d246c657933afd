"""Deadlines on calls that may never return."""

import threading
import time

import pytest

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import DaemonThreadPool, StalledError, bounded


def test_a_call_that_never_returns_is_given_up_on():
    never = threading.Event()
    with pytest.raises(StalledError, match="while reading it"):
        bounded(never.wait, Deadline(0.05), "reading it")
    never.set()


def test_the_deadline_bounds_silence_and_not_length():
    deadline = Deadline(1)

    def slow():
        for _ in range(30):
            bounded(lambda: time.sleep(0.05), deadline, "one part")
        return "done"

    assert bounded(slow, deadline, "all parts") == "done"


def test_after_an_error_no_task_is_still_running_and_no_thread_is_left():
    begun, ended, running = [], [], threading.Event()

    def task(number):
        if number == 0:
            running.wait()
            raise KeyError
        begun.append(number)
        running.set()
        time.sleep(0.05)
        ended.append(number)

    with DaemonThreadPool("trial", 2, Deadline()) as workers:
        with pytest.raises(KeyError):
            workers.map(task, range(1000), "trying")
        assert sorted(begun) == sorted(ended) and len(begun) < 999
    assert "shardkeep-trial" not in [thread.name for thread in threading.enumerate()]


def test_after_a_stall_a_call_is_given_up_on_sooner():
    never, deadline = threading.Event(), Deadline(1)
    with pytest.raises(StalledError):
        bounded(never.wait, deadline, "writing")
    with pytest.raises(StalledError):
        bounded(lambda: never.wait(0.9), deadline, "clearing up")
    never.set()
