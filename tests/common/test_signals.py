"""Signal handlers wait for a delivery point, and are otherwise left as they were."""

import faulthandler
import os
import signal
import threading

import pytest

import shardkeep
from shardkeep.common import signals

SIGNAL = signal.SIGUSR1


@pytest.fixture
def heard():
    heard = []
    before = signal.signal(SIGNAL, lambda *_: heard.append("signal"))
    yield heard
    signal.signal(SIGNAL, before)


def test_a_handler_runs_at_the_next_delivery_point_or_at_the_end(heard):
    handler = signal.getsignal(SIGNAL)
    with signals.deferred():
        signal.raise_signal(SIGNAL)
        heard.append("first")
        signals.deliver()
        with signals.interruptible():
            signal.raise_signal(SIGNAL)
            heard.append("second")
        signal.raise_signal(SIGNAL)
        heard.append("third")
    assert heard == ["first", "signal", "signal", "second", "third", "signal"]
    assert signal.getsignal(SIGNAL) is handler


def test_a_handler_that_raises_does_not_cost_another_its_turn(heard):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), signals.deferred():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(SIGNAL)
    signal.signal(signal.SIGINT, before)
    assert heard == ["signal"]


def test_a_handler_that_is_installed_during_a_call_stays(heard):
    def other(*_):
        chained(SIGNAL, None)

    with signals.deferred():
        chained = signal.signal(SIGNAL, other)
    signal.raise_signal(SIGNAL)
    assert signal.getsignal(SIGNAL) is other and heard == ["signal"]


def test_a_native_handler_in_front_of_pythons_is_kept(heard, tmp_path):
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(SIGNAL, dump, chain=True)
        shardkeep.save({"step": 1}, tmp_path / "saved")
        signal.raise_signal(SIGNAL)
        faulthandler.unregister(SIGNAL)
    assert "most recent call first" in (tmp_path / "dump").read_text() and heard == ["signal"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_during_a_call_hears_its_signals(heard):
    with signals.deferred():
        if (child := os.fork()) == 0:
            signal.raise_signal(SIGNAL)
            os._exit(0 if heard else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def test_a_call_in_another_thread_defers_nothing(heard):
    def call():
        with signals.deferred():
            entered.set()
            finished.wait(60)

    entered, finished = threading.Event(), threading.Event()
    (thread := threading.Thread(target=call)).start()
    entered.wait(60)
    signal.raise_signal(SIGNAL)
    finished.set()
    thread.join()
    assert heard == ["signal"]


@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
def test_the_users_own_code_can_be_interrupted(heard, tmp_path, method):
    class Slow:
        def state_dict(self):
            return self.work("state_dict")

        def load_state_dict(self, state):
            self.work("load_state_dict")

        def work(self, name):
            if name == method:
                signal.raise_signal(SIGNAL)
                heard.append(name)
            return {"count": 1}

    shardkeep.save({"slow": Slow()}, tmp_path)
    shardkeep.restore(tmp_path, {"slow": Slow()})
    assert heard[:2] == ["signal", method]
