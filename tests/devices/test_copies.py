"""Bytes between a device and the host. Each wait in the device code has a test here."""

import logging
import threading

import pytest
import torch

import shardkeep
from harness import gpu
from harness.gpu import simulator
from shardkeep.shard_io import buffers
from shardkeep.shard_io.write import copy_chunks
from shardkeep.shard_io.write.chunk_queue import ChunkQueue
from shardkeep.shard_io.write.fingerprint import fingerprints, on_device
from tests.support import faults
from tests.support.same import assert_same

MIB = 1 << 20


def mixed():
    return {
        "large": torch.randn(3000, 2001, device="cuda"),
        "turned": torch.randn(700, 900, device="cuda").bfloat16().T,
        "small": {str(i): torch.randn(i, device="cuda").half() for i in range(50)},
        "conjugate": torch.randn(300, 300, dtype=torch.complex64, device="cuda").conj(),
        "host": torch.randn(10),
        "flags": torch.rand(7, device="cuda") > 0.5,
    }


def queue_copy(target, source):
    """A copy that has not happened yet: on a real GPU, because much work is ahead of it."""
    if not gpu.IS_SIMULATED:
        torch.cuda._sleep(1 << 29)
    target.copy_(source, non_blocking=True)


def on_gpu(value, count=1 << 20):
    made = torch.full((count,), float(value), device="cuda")
    torch.cuda.synchronize()
    return made


@pytest.mark.parametrize("staging_bytes", [1 << 20, None])
def test_device_tensors_come_back_exactly(tmp_path, staging_bytes):
    state, fresh = mixed(), mixed()
    with shardkeep.Checkpointer(tmp_path, staging_bytes=staging_bytes) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.resume(fresh)
    assert_same(fresh, state)
    assert_same(shardkeep.load(tmp_path), state)


@pytest.fixture
def small_pieces(monkeypatch):
    """The pool is pinned in pieces of 16 MiB."""
    monkeypatch.setattr(buffers, "PINNED_PIECE_BYTES", 16 * MIB)
    monkeypatch.setattr(copy_chunks, "_BATCH_BYTES", 16 * MIB)


@pytest.mark.parametrize("staging_bytes", [40 * MIB, None])
def test_tensors_lie_across_the_pinned_pieces_of_the_pool(tmp_path, small_pieces, staging_bytes):
    state = {"first": mixed(), "second": mixed(), "third": mixed()}
    options = {"staging_bytes": staging_bytes, "reuse_unchanged": True}
    with shardkeep.Checkpointer(tmp_path, **options) as checkpointer:
        for step in (1, 2, 3):  # The second has several regions.
            state["second"]["large"] += 1
            checkpointer.save(step, state).result()
            assert_same(shardkeep.load(tmp_path), state)


def test_the_writer_gets_no_chunk_that_has_not_arrived(tmp_path, monkeypatch):
    def check_and_put(queue, message):
        if isinstance(message, memoryview):
            seen.append(bytes(message))
        put(queue, message)

    seen, put = [], ChunkQueue.put
    monkeypatch.setattr(ChunkQueue, "put", check_and_put)
    weights = torch.rand(12 * MIB, device="cuda")
    shardkeep.save({"weights": weights}, tmp_path)
    assert len(seen) > 1 and b"".join(seen) == weights.cpu().numpy().tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_small_tensors_that_are_joined_keep_every_bit(tmp_path, dtype):
    """Every pattern of 16 bits occurs, and so do NaNs of all kinds."""
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device="cuda").view(dtype)
    state = {
        "odd": bits[1:].clone(),
        "turned": bits.clone().view(64, -1).T,
        "stepped": bits.clone()[::3],
        "trained": torch.nn.Parameter(bits.clone()),
        "scalar": bits[-1].clone(),
    }
    shardkeep.save(state, tmp_path)
    integers = torch.int32 if dtype is torch.float32 else torch.int16
    for key, found in shardkeep.load(tmp_path).items():
        assert torch.equal(found.view(integers).cpu(), state[key].view(integers).cpu()), key


def test_a_parameter_that_is_given_other_memory_during_the_copy_fails_the_save(
    tmp_path, monkeypatch
):
    def swap_then_copy(*arguments):
        weights.data = on_gpu(2, 5)
        copy(*arguments)

    copy, weights = copy_chunks._copy, torch.nn.Parameter(on_gpu(1))
    monkeypatch.setattr(copy_chunks, "_copy", swap_then_copy)
    with pytest.raises(shardkeep.CheckpointError, match="given other memory"):
        shardkeep.save({"first": on_gpu(0), "weights": weights}, tmp_path)


def test_a_pool_that_a_stuck_thread_may_write_to_is_not_used_again(tmp_path, monkeypatch):
    def stuck_once(memory):
        if not stuck:
            stuck.append(memory)
            released.wait(60)
        fault_in(memory)

    stuck, released, fault_in = [], threading.Event(), buffers.fault_in
    monkeypatch.setattr(buffers, "fault_in", stuck_once)
    with shardkeep.Checkpointer(tmp_path, timeout=1) as checkpointer:
        checkpointer.save(1, state := {"weights": on_gpu(1)})
        assert "No progress" in str(faults.outcome(checkpointer.wait))
        checkpointer.save(2, state).result()
        released.set()
    assert not any(stuck[0][:4096])
    assert shardkeep.load(tmp_path)["weights"].eq(1).all()


def test_a_save_sees_queued_work_and_none_that_follows(tmp_path):
    weights, one, two = on_gpu(0), on_gpu(1), on_gpu(2)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        with torch.cuda.stream(torch.cuda.Stream()):
            queue_copy(weights, one)
            checkpointer.save(1, {"weights": weights})
        weights.copy_(two)
    assert shardkeep.load(tmp_path)["weights"].eq(1).all()


@pytest.mark.parametrize("call", ["save", "export", "in a state_dict"])
def test_a_copy_that_is_queued_into_a_host_tensor_is_waited_for(tmp_path, call):
    class Offloading:
        def state_dict(self):
            queue_copy(host, one)
            return {"host": host}

        load_state_dict = state_dict

    host, one = torch.zeros(1 << 20, pin_memory=True), on_gpu(1)
    state = Offloading() if call == "in a state_dict" else Offloading().state_dict()
    (shardkeep.export if call == "export" else shardkeep.save)({"it": state}, tmp_path / "a.pt")
    assert shardkeep.load(tmp_path / "a.pt")["it"]["host"].eq(1).all()


@pytest.mark.parametrize("write", ["export", "Lightning's plugin"])
def test_a_file_is_written_after_the_work_on_the_callers_stream(tmp_path, write):
    from shardkeep.launch import _core

    weights, one = on_gpu(0), on_gpu(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        queue_copy(weights, one)
        if write == "export":
            shardkeep.export({"weights": weights}, tmp_path / "a.pt")
        else:
            _core.write_torch_file({"weights": weights}, tmp_path / "a.pt", None, {})
    assert torch.load(tmp_path / "a.pt")["weights"].eq(1).all()


def test_an_export_waits_for_every_stream_of_the_states_device(tmp_path):
    weights, one = on_gpu(0), on_gpu(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        queue_copy(weights, one)
    shardkeep.export({"weights": weights}, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt")["weights"].eq(1).all()


@pytest.mark.parametrize("where", ["on the device", "on the host"])
def test_work_that_was_queued_before_a_restore_does_not_land_after_it(tmp_path, where):
    shardkeep.save({"weights": torch.ones(1 << 20)}, tmp_path)
    is_on_host, two = where == "on the host", on_gpu(2)
    weights = torch.zeros(1 << 20, pin_memory=True) if is_on_host else on_gpu(0)
    with torch.cuda.stream(torch.cuda.current_stream() if is_on_host else torch.cuda.Stream()):
        queue_copy(weights, two)
    shardkeep.restore(tmp_path, {"weights": weights})
    torch.cuda.synchronize()
    assert weights.eq(1).all()


def test_a_restore_has_arrived_for_every_stream_when_it_returns(tmp_path):
    saved, weights = torch.arange(12.0 * MIB), on_gpu(0, 12 * MIB)
    shardkeep.save({"weights": saved}, tmp_path)
    with torch.cuda.stream(torch.cuda.Stream()):
        shardkeep.restore(tmp_path, {"weights": weights})
    assert torch.equal(weights.cpu(), saved)


def test_a_restore_that_fails_leaves_no_copy_on_its_way(tmp_path):
    saved = {f"{n:03}": torch.ones(9000) for n in range(20)}
    shardkeep.save(saved, tmp_path)
    faults.flip(next(tmp_path.glob("step*/*.shard")), 19 * 36000)
    state = {key: on_gpu(0, 9000) for key in saved}
    with pytest.MonkeyPatch.context() as patch, torch.cuda.stream(torch.cuda.Stream()):
        patch.setattr("shardkeep.shard_io.read.ranges._CACHED_BYTES", 1)
        patch.setattr(
            "shardkeep.shard_io.read.ranges._request", unchecked(shardkeep.shard_io.read.ranges)
        )
        with pytest.raises(shardkeep.CorruptCheckpointError):
            shardkeep.restore(tmp_path, state)
    state["000"].fill_(5)
    torch.cuda.synchronize()
    assert state["000"].eq(5).all()


def unchecked(ranges):
    """Requests whose blocks are checked as they are copied, as host tensors are."""
    request = ranges._request
    return lambda *arguments: request(*arguments)._replace(checked_early=False)


def test_a_save_that_fails_leaves_no_copy_on_its_way_into_the_pool(tmp_path, monkeypatch):
    def copy_then_fail(*arguments):
        copy(*arguments)
        raise MemoryError

    def copy_then_let_the_device_finish(*arguments):
        copy(*arguments)
        torch.cuda.synchronize()

    copy, one = copy_chunks._copy, on_gpu(1)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        with torch.cuda.stream(torch.cuda.Stream()):
            monkeypatch.setattr(copy_chunks, "_copy", copy_then_fail)
            checkpointer.save(1, {"weights": one})
        assert faults.outcome(checkpointer.wait)
        monkeypatch.setattr(copy_chunks, "_copy", copy_then_let_the_device_finish)
        checkpointer.save(2, {"weights": torch.zeros(1 << 20)}).result()
    assert shardkeep.load(tmp_path)["weights"].eq(0).all()


def test_fingerprints_on_the_device_match_the_same_sums_on_the_host():
    tensors = [torch.randn(n) for n in (1, 1001, 11_000_001, 5)]
    assert fingerprints([[tensor.cuda()] for tensor in tensors]) == on_device(tensors)


def test_device_memory_does_not_grow_with_the_state(tmp_path):
    state = {"turned": torch.empty(8192, 12288, device="cuda").T}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        checkpointer.save(1, state)
        assert torch.cuda.max_memory_allocated() - before < 192 * MIB
        torch.cuda.reset_peak_memory_stats()
        checkpointer.resume(state)
    assert torch.cuda.max_memory_allocated() - before < 32 * MIB


@pytest.mark.simulated
@pytest.mark.parametrize(("count", "size"), [(1, 128 * MIB), (100, MIB + 5), (4000, 16 << 10)])
def test_a_fingerprint_takes_few_operations_and_one_wait(count, size):
    tensors = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(count)]
    simulator.reset()
    fingerprints([[tensor] for tensor in tensors])
    setting_up = 2
    assert simulator.counters.operations - setting_up <= 8 * -(-count * size // (64 * MIB))
    assert simulator.counters.waits == 1


@pytest.mark.simulated
@pytest.mark.parametrize(("count", "size"), [(1, 128 * MIB), (4000, 16 << 10)])
def test_a_save_takes_few_copies_and_few_waits(tmp_path, count, size):
    state = {str(n): torch.empty(size // 4, device="cuda") for n in range(count)}
    simulator.reset()
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
    assert 1 <= simulator.counters.queued <= min(count, 8) and simulator.counters.waits <= 4


@pytest.mark.simulated
def test_a_piece_that_cannot_be_pinned_leaves_the_others_pinned(
    tmp_path, small_pieces, monkeypatch, caplog
):
    def refuse_the_second(*arguments):
        sizes.append(arguments[1])
        simulator.counters.pin_fails = len(sizes) == 2
        return register(*arguments)

    sizes, register = [], torch.cuda.cudart().cudaHostRegister
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", refuse_the_second)
    state = {"weights": torch.rand(11 * MIB, device="cuda")}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state).result()
        simulator.reset()
        checkpointer.save(2, state)
    assert sizes == [16 * MIB] * 3 and simulator.counters.queued == 2
    assert caplog.text.count("Cannot pin") == 1 and "pin 16 MiB" in caplog.text
    assert_same(shardkeep.load(tmp_path), state)


@pytest.mark.simulated
def test_resume_pins_the_pool_and_a_larger_state_pins_only_the_rest(
    tmp_path, small_pieces, monkeypatch
):
    def note_and_pin(address, size, flags):
        pinned.append((size, threading.current_thread()))
        return register(address, size, flags)

    pinned, register, caller = [], torch.cuda.cudart().cudaHostRegister, threading.current_thread()
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", note_and_pin)
    state = {"weights": torch.rand(5 * MIB, device="cuda")}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(state)
        assert pinned == [(16 * MIB, caller), (8 * MIB, caller)]
        checkpointer.save(1, state)
        assert len(pinned) == 2
        simulator.reset()
        checkpointer.save(2, state := state | {"more": torch.rand(4 * MIB, device="cuda")})
    assert [size // MIB for size, _ in pinned[2:]] == [16, 8] and simulator.counters.queued >= 4
    assert_same(shardkeep.load(tmp_path), state)


@pytest.mark.simulated
def test_a_restore_queues_its_copies_and_reads_on(tmp_path):
    shardkeep.save({str(n): torch.ones(4096) for n in range(1000)}, tmp_path)
    state = {str(n): torch.empty(4096, device="cuda") for n in range(1000)}
    simulator.reset()
    shardkeep.restore(tmp_path, state)
    assert simulator.counters.queued >= 1000 and simulator.counters.waits < 30


@pytest.mark.simulated
def test_memory_that_cannot_be_pinned_costs_only_speed(tmp_path, caplog):
    state, fresh = mixed(), mixed()
    simulator.counters.pin_fails = 1
    try:
        with caplog.at_level(logging.WARNING):
            shardkeep.save(state, tmp_path)
            shardkeep.restore(tmp_path, fresh)
        assert not simulator.counters.has_error  # It would fail the user's next kernel.
    finally:
        simulator.reset()
    assert_same(fresh, state)
    assert "Cannot pin" in caplog.text


@pytest.mark.simulated
@pytest.mark.parametrize("stalls", [False, True])
def test_no_thread_calls_the_device_once_save_has_returned(tmp_path, stalls):
    def held_up(name, path, act):
        if name == "pwrite" and ".shard" in path:
            released.wait(60)
        return act()

    released, state = threading.Event(), mixed()
    with faults.system_calls(held_up), shardkeep.Checkpointer(tmp_path, timeout=1) as checkpointer:
        future = checkpointer.save(1, state)
        simulator.reset()
        stalls or released.set()
        assert bool(future.exception()) == stalls
        released.set()
        assert simulator.counters.threads == 0
        faults.outcome(checkpointer.wait)


@pytest.mark.simulated
def test_two_threads_can_use_the_simulated_device():
    """One needs the GIL while it has the simulator's lock, and the other the reverse."""

    def record_events():
        while not is_done.is_set():
            torch.cuda.Event().record()

    is_done, thread = threading.Event(), threading.Thread(target=record_events)
    thread.start()
    copies = [torch.ones(4, device="cuda").cpu() for _ in range(20)]
    is_done.set()
    thread.join()
    assert torch.cat(copies).eq(1).all()
