"""These need a GPU, and skip without one even in CI."""

import pytest
import torch

import shardkeep
from shardkeep.shard_io.fingerprint import fingerprints, on_device

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def mixed():
    return {
        "large": torch.randn(3000, 2001, device="cuda"),
        "turned": torch.randn(700, 900, device="cuda").bfloat16().T,
        "small": {str(i): torch.randn(i, device="cuda").half() for i in range(50)},
        "conjugate": torch.randn(300, 300, dtype=torch.complex64, device="cuda").conj(),
        "host": torch.randn(10),
        "flags": torch.rand(7, device="cuda") > 0.5,
    }


@pytest.mark.parametrize("staging_bytes", [1 << 20, None])
def test_device_tensors_come_back_exactly(tmp_path, staging_bytes):
    state, fresh = mixed(), mixed()
    with shardkeep.Checkpointer(tmp_path, staging_bytes=staging_bytes) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.resume(fresh)
    torch.testing.assert_close(fresh, state, rtol=0, atol=0)


def test_a_save_sees_queued_work_and_none_that_follows(tmp_path):
    weights, busy = torch.zeros(1 << 24, device="cuda"), torch.randn(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with shardkeep.Checkpointer(tmp_path) as checkpointer, torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            busy @ busy
        weights += 1
        checkpointer.save(1, {"weights": weights})
        weights += 1
    assert torch.equal(shardkeep.load(tmp_path)["weights"], torch.ones(1 << 24))


def test_device_memory_does_not_grow_with_the_state(tmp_path):
    state = {"turned": torch.randn(16384, 16384, device="cuda").T}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        checkpointer.save(1, state)
        checkpointer.resume(state)
    assert torch.cuda.max_memory_allocated() - before < 256 << 20


def test_fingerprints_on_the_device_match_the_same_sum_on_the_host():
    tensors = [torch.randn(n) for n in (1, 1001, 9_000_001)]
    assert fingerprints([[tensor.cuda()] for tensor in tensors]) == on_device(tensors)


def test_the_device_generator_and_a_fused_optimizer_resume(tmp_path):
    def build():
        model = torch.nn.Linear(8, 8, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        return {"model": model, "optimizer": optimizer, "rng": shardkeep.RNG()}

    def step(state):
        state["model"](torch.randn(4, 8, device="cuda")).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return state["model"].weight

    state, fresh = build(), build()
    step(state)
    shardkeep.save(state, tmp_path)
    expected = step(state)
    shardkeep.restore(tmp_path, fresh)
    assert torch.equal(step(fresh), expected)
