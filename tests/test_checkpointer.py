"""The calls of a Checkpointer, in one process."""

import functools
import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import Checkpointer, StorageError, UsageError
from tests.support import faults
from tests.support.faults import blank, restored, state_of, steps_in


def test_opening_and_resuming_write_nothing(tmp_path):
    with Checkpointer(tmp_path / "new") as checkpointer:
        assert checkpointer.resume(blank()) is None
    assert list(tmp_path.iterdir()) == []


def test_save_returns_with_a_copy_before_anything_commits(tmp_path):
    gate, state = faults.Gate(faults.shard_sync), state_of(1)
    with faults.system_calls(gate), Checkpointer(tmp_path) as checkpointer:
        future = checkpointer.save(1, state)
        weights = weakref.ref(state.pop("weights").zero_())
        gate.reached.wait()
        outlook = future.cancel(), future.done(), steps_in(tmp_path), weights(), gc.isenabled()
        gate.opened.set()
    assert outlook == (False, False, [], None, True)
    assert restored(future.result().path) == (1, 1)


def test_the_state_is_let_go_of_without_the_cyclic_collector(tmp_path):
    state = state_of(1)
    weights = weakref.ref(state["weights"])
    gc.disable()
    try:
        with Checkpointer(tmp_path / "new") as checkpointer:
            checkpointer.resume(state)
            checkpointer.save(1, state)
            checkpointer.resume(state)
        del state
        assert weights() is None and not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("next_call", ["save", "wait", "resume", "close"])
def test_a_failure_is_raised_once_by_the_next_call(tmp_path, next_call):
    arguments = {"save": (2, state_of(2)), "resume": (blank(),)}.get(next_call, ())
    with Checkpointer(tmp_path) as checkpointer:
        with faults.system_calls(faults.failing(faults.shard_sync)):
            error = checkpointer.save(1, state_of(1)).exception()
        with pytest.raises(StorageError) as raised:
            getattr(checkpointer, next_call)(*arguments)
        assert raised.value is error and faults.attempts_in(tmp_path) == []
        getattr(checkpointer, next_call)(*arguments)
    assert steps_in(tmp_path) == [2] * (next_call == "save")


def test_metrics_and_metadata_are_copied_and_come_back(tmp_path):
    metrics = {"loss": torch.tensor([0.5]), "top1": np.float32(0.25), "epoch": 3}
    metadata = {"tags": ["a"]}
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(np.int64(7), state_of(7), metrics=metrics, metadata=metadata)
        metadata["tags"].append("b")
    (checkpoint,) = shardkeep.checkpoints(tmp_path)
    assert checkpoint.metrics == {"loss": 0.5, "top1": 0.25, "epoch": 3}
    assert (checkpoint.step, checkpoint.metadata) == (7, {"tags": ["a"]})
    assert checkpoint.nbytes == sum(
        file.stat().st_size for file in tmp_path.glob("step-*/*") if "commit" not in file.name
    )


@pytest.mark.parametrize(
    "wrong",
    [
        {"step": -1},
        {"step": 1.0},
        {"step": True},
        {"step": 1 << 63},
        {"metrics": [1]},
        {"metrics": {"loss": torch.ones(2)}},
        {"metadata": {1: 2}},
        {"metadata": {"a": object()}},
        {"metadata": functools.reduce(lambda inner, _: {"a": inner}, range(101), {})},
    ],
)
def test_a_wrong_argument_is_refused_by_save_itself_before_anything_is_written(tmp_path, wrong):
    with Checkpointer(tmp_path) as checkpointer, pytest.raises(UsageError, match=next(iter(wrong))):
        checkpointer.save(**{"step": 1, "state": state_of(1), **wrong})
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "wrong", [{"timeout": 0}, {"timeout": None}, {"timeout": float("inf")}, {"staging_bytes": 10}]
)
def test_a_wrong_option_is_refused_by_name(tmp_path, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        Checkpointer(tmp_path, **wrong)


def test_closing_ends_every_thread_and_every_use(tmp_path):
    before = set(threading.enumerate())
    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state_of(1))
    assert set(threading.enumerate()) <= before
    checkpointer.close()
    with pytest.raises(UsageError, match="closed"):
        checkpointer.save(2, state_of(2))


def test_a_call_from_a_futures_callback_is_refused_rather_than_deadlocked(tmp_path):
    gate, outcomes = faults.Gate(faults.shard_sync), []
    with faults.system_calls(gate), Checkpointer(tmp_path) as checkpointer:
        future = checkpointer.save(1, state_of(1))
        future.add_done_callback(lambda _: outcomes.append(faults.outcome(checkpointer.wait)))
        gate.opened.set()
    assert isinstance(outcomes[0], UsageError)


def test_a_save_that_can_start_no_thread_fails_and_the_next_one_works(tmp_path, monkeypatch):
    def no_threads(_):
        raise RuntimeError("can't start new thread")

    with Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state_of(1))
        checkpointer.wait()
        with (
            monkeypatch.context() as patch,
            pytest.raises(shardkeep.CheckpointError, match="thread"),
        ):
            patch.setattr(threading.Thread, "start", no_threads)
            checkpointer.save(2, state_of(2))
            checkpointer.wait()
        checkpointer.save(3, state_of(3))
    assert steps_in(tmp_path) == [1, 3]
