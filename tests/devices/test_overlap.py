"""`overlap=True`: the copy runs after `save` has returned, and no change to a tensor escapes it."""

import contextlib
import os
import threading

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers

import shardkeep
from harness import gpu
from harness.gpu import simulator
from shardkeep.shard_io import buffers
from shardkeep.shard_io.write import copy_chunks, deferred_copy, device_fingerprint
from shardkeep.shard_io.write.deferred_copy import DeferredCopy
from shardkeep.shard_io.write.shard_writer import ShardWriter
from tests.devices.test_training import KINDS, WRAPS, local, sizes
from tests.support import faults
from tests.support.same import assert_same

MIB = 1 << 20


@contextlib.contextmanager
def held_up(owner=DeferredCopy, name="run", seconds=60):
    """The copy's thread stops before this method, until the block ends or the time is up.

    Yields an event that is set once it has got there.
    """

    def wait_then_call(*arguments):
        if threading.current_thread().name == "shardkeep-copy":
            has_stopped.set()
            released.wait(seconds)
        return method(*arguments)

    has_stopped, released, method = threading.Event(), threading.Event(), getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wait_then_call)
        try:
            yield has_stopped
        finally:
            released.set()


def build(wrap=lambda model: model, seed=1, **options):
    torch.manual_seed(seed)
    layers = nn.Linear(8, 701), nn.BatchNorm1d(701), nn.Tanh(), nn.Linear(701, 500)
    model = wrap(nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    return {"model": model, "optimizer": optimizer, "rng": shardkeep.RNG()}


def backward(state):
    state["model"](torch.randn(4, 8, device="cuda")).square().sum().backward()


def train(state):
    backward(state)
    with torch.device("cpu"):
        state["optimizer"].step()
    state["optimizer"].zero_grad()
    return state


def values(state):
    held = [it for entry in state["optimizer"].state.values() for _, it in sorted(entry.items())]
    return [local(it) for it in (*state["model"].state_dict().values(), *held)]


def assert_holds(root, expected, **options):
    shardkeep.restore(root, restored := build(seed=2, **options))
    assert_same(values(restored), expected)


@pytest.mark.parametrize("size", sizes())
@pytest.mark.parametrize("kind", ["plain", "fused"])
@pytest.mark.parametrize("wrap", ["DDP", "FSDP2"])
def test_a_run_that_saves_every_step_resumes_bit_for_bit(wrap, kind, size, ranks, tmp_path):
    """Each copy is late: it begins only after the optimizer's step, unless that waits for it."""

    def job(rank):
        unbroken = build(WRAPS[wrap], **KINDS[kind])
        expected = [values(train(unbroken)) for _ in range(5)]
        old = train(build(WRAPS[wrap], **KINDS[kind]))
        with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
            for step in (0, 1, 2):
                with held_up(seconds=0.2) as has_stopped:
                    checkpointer.save(step, old)
                    train(old)
                assert has_stopped.is_set()
            for step in (2, 1):
                checkpointer.resume(new := build(WRAPS[wrap], 2, **KINDS[kind]), step=step)
                assert_same(values(new), expected[step])
                assert_same(values(train(train(new))), expected[step + 2])

    ranks.run(size, job)


def test_save_returns_before_the_copy_and_buffers_may_change_at_once(tmp_path):
    expected = values(state := train(build()))
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer, held_up() as has_stopped:
        future = checkpointer.save(1, state)
        assert has_stopped.wait(60)
        backward(state)
        assert not future.done()
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize("size", sizes())
@pytest.mark.parametrize("wrap", ["DDP", "FSDP2"])
def test_a_weight_that_the_forward_pass_changes_fails_the_save_on_every_rank(
    wrap, size, ranks, tmp_path
):
    def job(rank):
        def clamp(*_):
            held = weight.to_local() if wrap == "FSDP2" else weight
            if wrap == "DDP" or rank == 0:
                held.data.mul_(0.5)

        state = train(build(WRAPS[wrap]))
        weight = next(state["model"].parameters())
        state["model"].register_forward_pre_hook(clamp, prepend=True)
        with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
            with held_up():
                checkpointer.save(1, state)
                backward(state)
            with pytest.raises(shardkeep.StateChangedError, match=r"\bmodel/0\.weight changed"):
                checkpointer.wait()
            assert not shardkeep.checkpoints(tmp_path)

            expected = values(state)
            with held_up() as has_stopped:
                checkpointer.save(2, state)
                backward(state)
            checkpointer.wait()
            assert not has_stopped.is_set()
            checkpointer.resume(state)
        assert_same(values(state)[0], expected[0])

    ranks.run(size, job)


def test_an_ema_that_is_swapped_in_and_back_fails_the_save(tmp_path):
    state = train(build())
    bias = state["model"][3].bias
    kept = bias.detach().clone()
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
        with held_up(buffers.Buffer, "take") as has_been_read:
            with held_up():
                checkpointer.save(1, state)
                bias.data.copy_(kept + 1)
                torch.cuda.synchronize()
            assert has_been_read.wait(60)
            torch.cuda.synchronize()
            bias.data.copy_(kept)
        with pytest.raises(shardkeep.StateChangedError, match=r"^model/3\.bias changed"):
            checkpointer.wait()


def test_a_change_between_the_fingerprint_and_the_transfer_is_not_saved(tmp_path):
    expected = values(state := train(build()))
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
        with held_up(buffers.Buffer, "take") as has_been_read:
            checkpointer.save(1, state)
            assert has_been_read.wait(60)
            torch.cuda.synchronize()
            state["model"][0].weight.data.add_(1)
        checkpointer.wait()
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize("change", ["a moment", "a storage is freed"])
def test_any_other_change_is_named(tmp_path, change):
    state = train(build())
    moment = state["optimizer"].state[state["model"][3].weight]["exp_avg"]
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
        with held_up():
            checkpointer.save(1, state)
            moment[-1, -1].add_(1) if change == "a moment" else moment.untyped_storage().resize_(0)
            torch.cuda.synchronize()
        with pytest.raises(
            shardkeep.StateChangedError, match=r"^optimizer/[^,]*3\.weight/exp_avg "
        ):
            checkpointer.wait()


def test_tensors_that_are_dropped_or_moved_to_the_host_are_still_saved(tmp_path):
    expected = values(state := train(build()))
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer, held_up():
        checkpointer.save(1, state)
        state["optimizer"].state.clear()
        state["model"].cpu()
        torch.full((701, 8), 7.0, device="cuda")  # It would get the memory of a weight.
    assert_holds(tmp_path, expected)


@pytest.mark.parametrize("why", ["a small pool", "on the host", "no optimizer"])
def test_what_cannot_be_deferred_is_copied_in_the_pause(tmp_path, why):
    model = nn.Linear(600, 600, device="cpu" if why == "on the host" else "cuda")
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    expected, cap = model.weight.detach().clone(), MIB if why == "a small pool" else None
    with (
        shardkeep.Checkpointer(tmp_path, overlap=True, staging_bytes=cap) as checkpointer,
        held_up(),
    ):
        checkpointer.save(1, {"model": model} if why == "no optimizer" else state)
        model.weight.data.add_(1)
    assert_same(shardkeep.load(tmp_path)["model"]["weight"], expected.cpu())


@pytest.mark.parametrize("seed", range(4))
def test_tensors_of_any_size_lie_across_slabs_and_pinned_pieces(tmp_path, monkeypatch, seed):
    for module in (buffers, deferred_copy):
        monkeypatch.setattr(module, "PINNED_PIECE_BYTES", 8 * MIB)
    monkeypatch.setattr(copy_chunks, "_BATCH_BYTES", 8 * MIB)
    monkeypatch.setattr(device_fingerprint, "SLAB_BYTES", 3 * MIB)
    torch.manual_seed(seed)
    counts = [0, 1, 1024, 2048, 3 * MIB, MIB, *torch.randint(MIB, (8,)).tolist()]
    tensors = [torch.randn(counts[at], device="cuda") for at in torch.randperm(len(counts))]
    tensors += [torch.randn(33, 5, device="cuda").T, torch.randn(77, device="cuda").bfloat16()]
    model = nn.ParameterList(tensors)
    state = {"model": model, "optimizer": torch.optim.SGD(list(model)[1:]), "plain": [1.5] * 99}
    with shardkeep.Checkpointer(
        tmp_path, overlap=True, reuse_unchanged=seed % 2 == 1
    ) as checkpointer:
        for step in (1, 2, 3):
            model[step].data.add_(1)
            with held_up(seconds=0) as was_deferred:
                checkpointer.save(step, state).result()
            assert was_deferred.is_set()
            assert_same(shardkeep.load(tmp_path)["model"], model.state_dict())


@pytest.mark.filterwarnings("ignore:This job has one node")
def test_a_fast_save_is_overlapped_too(tmp_path):
    state = train(build())
    root, node = tmp_path / "root", tmp_path / "node"
    with shardkeep.Checkpointer(root, local=node, overlap=True) as checkpointer:
        for step in (1, 2):
            expected = values(state)
            with held_up(seconds=0.2) as has_stopped:
                checkpointer.save(step, state, durable=False)
                train(state)
            assert has_stopped.is_set()
    assert_holds(root, expected)


def test_the_copy_of_a_failed_save_does_not_land_in_the_next(tmp_path, monkeypatch):
    def refuse(*_):
        raise shardkeep.StorageError("The disk is away.")

    state = train(build())
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer, held_up(seconds=0.5):
        with monkeypatch.context() as patch:
            patch.setattr("shardkeep.shard_io.write.sinks.sink_for", refuse)
            checkpointer.save(1, state)
            assert "away" in str(faults.outcome(checkpointer.wait))
        checkpointer.save(2, {"other": torch.ones(3)})
        assert "shardkeep-copy" not in [it.name for it in threading.enumerate()]


def test_the_hook_goes_with_the_checkpointer_and_holds_no_forked_child_back(tmp_path):
    hooks, state = dict(optimizers._global_optimizer_pre_hooks), train(build())
    on_host = torch.optim.SGD(nn.Linear(2, 2).parameters())
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer, held_up():
        checkpointer.save(1, state)
        if not (child := os.fork()):
            on_host.step()
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert dict(optimizers._global_optimizer_pre_hooks) == hooks


@pytest.mark.simulated
def test_the_copy_uses_little_of_the_states_device_and_no_other(tmp_path, monkeypatch):
    gpu.need_devices(2)
    monkeypatch.setattr(device_fingerprint, "SLAB_BYTES", MIB)
    model = nn.Linear(3000, 3000, device="cuda:1")
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    simulator.counters.contexts = 0b10
    simulator.reset()
    before = simulator.counters.bytes
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
        checkpointer.save(1, state)
    assert simulator.counters.touched == 0b10 and simulator.counters.threads == 2
    assert simulator.counters.peak - before < 4 * MIB
    assert_same(shardkeep.load(tmp_path)["model"], model.state_dict())


def test_a_copy_that_is_given_up_leaves_nothing_queued(tmp_path, monkeypatch):
    """Or the first slab would land in the next save's chunks."""

    def finish_all_then_write(*arguments):
        torch.cuda.synchronize()
        return submit(*arguments)

    submit = ShardWriter._submit_waiting
    monkeypatch.setattr(device_fingerprint, "SLAB_BYTES", MIB)
    model = nn.ParameterList(torch.ones(MIB // 4, device="cuda") for _ in range(2))
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
        with held_up():
            checkpointer.save(1, state)
            model[1].untyped_storage().resize_(0)
        assert "model/1 changed" in str(faults.outcome(checkpointer.wait))
        monkeypatch.setattr(ShardWriter, "_submit_waiting", finish_all_then_write)
        checkpointer.save(2, other := {"other": torch.rand(MIB // 2)})
    assert_same(shardkeep.load(tmp_path), other)


@pytest.mark.simulated
@pytest.mark.parametrize(("slabs", "waits"), [(20, 0), (50, 18)])
def test_only_so_many_slabs_are_queued(tmp_path, monkeypatch, slabs, waits):
    monkeypatch.setattr(device_fingerprint, "SLAB_BYTES", 4096)
    model = nn.ParameterList([torch.ones(1024 * slabs, device="cuda")])
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer, held_up():
        checkpointer.save(1, state)
        simulator.reset()
    assert simulator.counters.waits == waits + 2


def test_neighbours_are_one_transfer_unless_a_pinned_piece_ends_between_them():
    row, end = torch.empty(4096, dtype=torch.uint8), buffers.PINNED_PIECE_BYTES
    offsets = (end - 8192, end - 4096, end, end + 8192)
    slab = [deferred_copy._Segment(0, row, 0, offset) for offset in offsets]
    expected = [(0, 8192, end - 8192), (8192, 12288, end), (12288, 16384, end + 8192)]
    assert deferred_copy._transfers(slab) == expected


@pytest.mark.parametrize("method", ["fingerprint", "run"])
def test_a_device_without_room_for_the_scratch_costs_one_save(tmp_path, monkeypatch, method):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(DeferredCopy, method, run_out)
    expected = values(state := train(build()))
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
        checkpointer.save(1, state)
        with pytest.raises(shardkeep.CheckpointError, match=r"overlap=True.*out of memory"):
            checkpointer.wait()
        checkpointer.save(2, state)
    assert_holds(tmp_path, expected)


def test_a_copy_that_is_stuck_times_out_and_spoils_no_later_save(tmp_path, monkeypatch):
    def release_then_write(*arguments):
        stuck.close()
        copier.join()
        return submit(*arguments)

    state, submit = train(build()), ShardWriter._submit_waiting
    with (
        shardkeep.Checkpointer(tmp_path, overlap=True, timeout=2) as checkpointer,
        contextlib.ExitStack() as stuck,
    ):
        stuck.enter_context(held_up())
        checkpointer.save(1, state)
        train(state)
        assert "copying from the device" in str(faults.outcome(checkpointer.wait))
        checkpointer._session.root.deadline.timeout = 300  # The disk may be busy.
        (copier,) = (it for it in threading.enumerate() if it.name == "shardkeep-copy")
        monkeypatch.setattr(ShardWriter, "_submit_waiting", release_then_write)
        checkpointer.save(2, other := {"other": torch.rand(MIB)}).result()
    assert_same(shardkeep.load(tmp_path), other)


def test_large_entries_that_have_files_of_their_own_are_deferred_and_can_be_thinned(tmp_path):
    model = nn.Linear(1100, 1001, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.randn(1100, device="cuda")).sum().backward()
    optimizer.step()
    with shardkeep.Checkpointer(tmp_path, overlap=True) as checkpointer:
        saved = checkpointer.save(1, {"model": model, "optimizer": optimizer}).result()
    assert_same(shardkeep.load(saved)["optimizer"]["state"], optimizer.state_dict()["state"])
    assert len(list(tmp_path.glob("*/*.shard"))) == 3  # The third has the plain values.
    shardkeep.thin(saved, only="model", force=True)
    assert_same(shardkeep.load(saved), {"model": model.state_dict()})
