"""`resume` gets the staging pool ready, so that a job's first save copies into warm pages."""

import collections
import threading

import pytest
import torch
from torch import nn

import shardkeep
from shardkeep.common.deadline import Deadline
from shardkeep.shard_io import buffers
from shardkeep.shard_io.write import pool as pools
from shardkeep.shard_io.write.shard_writer import ShardWriter
from shardkeep.state import size_estimate
from tests.support.same import assert_same

MIB = 1 << 20


class Holder:
    """As DCP's tutorial wraps a state."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, saved):
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])


def state_of(kind):
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 100))
    model[0].requires_grad_(kind not in ("frozen", "Trainable"))
    options = {"SGD": {}, "momentum": {"momentum": 0.9}}.get(kind)
    build = torch.optim.AdamW if options is None else torch.optim.SGD
    optimizer = build([it for it in model.parameters() if it.requires_grad], **options or {})
    state = {"model": shardkeep.Trainable(model) if kind == "Trainable" else model, "it": optimizer}
    return {"app": Holder(model, optimizer)} if kind == "wrapped" else state, model, optimizer


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "momentum", "frozen", "Trainable", "wrapped"])
def test_the_size_is_foreseen_before_the_optimizer_has_state(tmp_path, kind):
    state, model, optimizer = state_of(kind)
    before = size_estimate.of(state).nbytes
    model(torch.ones(300)).sum().backward()
    optimizer.step()
    saved = shardkeep.save(state, tmp_path).nbytes
    assert [before, size_estimate.of(state).nbytes] == pytest.approx([saved, saved], rel=0.02)


@pytest.fixture
def allocated(monkeypatch):
    """The size of each staging pool that is made."""

    def note(size):
        sizes.append(size)
        return allocate(size)

    sizes, allocate = [], pools._allocate
    monkeypatch.setattr(pools, "_allocate", note)
    return sizes


def test_the_first_save_and_a_somewhat_larger_one_use_the_pool_of_the_resume(tmp_path, allocated):
    state = {"weights": torch.rand(5 * MIB)}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(state)
        assert allocated == [24 * MIB]
        checkpointer.save(1, state)
        checkpointer.save(2, state := state | {"more": torch.rand(4 * MIB)})
    assert allocated == [24 * MIB]
    assert_same(shardkeep.load(tmp_path), state)


@pytest.mark.parametrize(("options", "size"), [({}, 48 * MIB), ({"skip": ["hidden"]}, 24 * MIB)])
def test_a_checkpoint_that_is_restored_whole_gives_the_size(tmp_path, allocated, options, size):
    state = {"weights": torch.ones(5 * MIB), "hidden": [torch.ones(5 * MIB)]}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(state, **options)
    assert allocated[1:] == [size]


@pytest.mark.parametrize(("free", "sizes"), [(1024 * MIB, [264 * MIB]), (900 * MIB, [])])
def test_the_program_keeps_most_of_the_free_memory(tmp_path, monkeypatch, allocated, free, sizes):
    monkeypatch.setattr(pools, "free_bytes", lambda *_: free)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume({"weights": torch.empty(100 * MIB)})
    assert allocated == sizes


@pytest.mark.parametrize("is_stuck", [False, True], ids=["late", "stuck"])
def test_the_thread_that_faults_pages_in_never_writes_into_a_save(tmp_path, monkeypatch, is_stuck):
    def late(memory):
        has_begun.set()
        is_copied.wait(60 if is_stuck else 0.3)
        fault_in(memory)
        has_ended.set()

    def write_afterwards(*arguments):
        is_copied.set()
        has_ended.wait(60)
        return submit(*arguments)

    has_begun, is_copied, has_ended = (threading.Event() for _ in range(3))
    fault_in, submit = buffers.fault_in, ShardWriter._submit_waiting
    monkeypatch.setattr(buffers, "fault_in", late)
    monkeypatch.setattr(ShardWriter, "_submit_waiting", write_afterwards)
    state = {"weights": torch.rand(MIB)}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(state)
        assert has_begun.wait(60)
        if is_stuck:
            checkpointer._stager.pool._warming[0].deadline = Deadline(0.1)
        checkpointer.save(1, state)
    assert_same(shardkeep.load(tmp_path), state)


def test_a_resume_succeeds_without_memory_for_the_pool(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise MemoryError

    monkeypatch.setattr(pools, "Buffer", refuse)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.resume({"weights": torch.ones(3)}) is None


def test_a_state_is_asked_nothing_and_cannot_fail_the_resume(tmp_path):
    class Dataset(collections.UserDict):
        def __getitem__(self, key):
            asked.append(key)

    class Grouped(nn.Linear):
        def parameters(self, decay):
            asked.append(decay)

    asked, broken = [], torch.optim.SGD(nn.Linear(2, 2).parameters())
    broken.param_groups = None
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        assert checkpointer.resume({"a": Dataset(a=1), "b": Grouped(2, 2), "c": broken}) is None
    assert not asked
