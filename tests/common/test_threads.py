"""Deadlines on calls that may never return."""

import multiprocessing
import threading
import time

import pytest

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import DaemonThreadPool, StalledError, bounded, reusing_call_thread


def test_a_call_that_never_returns_is_given_up_on():
    never = threading.Event()
    with pytest.raises(StalledError, match="while reading it"):
        bounded(never.wait, Deadline(0.05), "reading it")
    never.set()


def test_calls_share_a_thread_until_the_block_ends():
    deadline = Deadline()
    with reusing_call_thread():
        first = bounded(threading.current_thread, deadline, "looking")
        with pytest.raises(ZeroDivisionError):
            bounded(lambda: 1 / 0, deadline, "failing")
        assert bounded(threading.current_thread, deadline, "looking") is first
    assert not first.is_alive()
    assert not bounded(threading.current_thread, deadline, "looking").is_alive()


def test_a_call_does_not_wait_behind_one_that_has_stalled():
    never, deadline = threading.Event(), Deadline(0.05)
    with reusing_call_thread():
        with pytest.raises(StalledError):
            bounded(never.wait, deadline, "reading it")
        deadline.timeout = 100
        assert bounded(lambda: "read", deadline, "reading another") == "read"
    never.set()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_thread():
    """A `load_state_dict` may fork a loader's workers in the middle of a restore."""
    deadline = Deadline(20)
    with reusing_call_thread():
        bounded(int, deadline, "starting the thread")
        child = multiprocessing.get_context("fork").Process(
            target=bounded, args=(int, deadline, "calling in the child")
        )
        child.start()
        child.join()
    assert child.exitcode == 0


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
