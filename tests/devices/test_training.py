"""Live objects on devices: which device is used, generators, offloading and fused optimizers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

import shardkeep
from harness import gpu, needs
from harness.gpu import simulator
from tests.support.same import assert_same


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().clone()


def mesh():
    return init_device_mesh("cuda", (dist.get_world_size(),))


WRAPS = {
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP2": lambda model: fully_shard(model, mesh=mesh()),
    "offloaded": lambda model: fully_shard(model, mesh=mesh(), offload_policy=CPUOffloadPolicy()),
}
KINDS = {"plain": {}, "fused": {"fused": True}, "capturable": {"capturable": True}}


def sizes():
    return [1, 2] if gpu.KIND == "real" else [2]


@pytest.mark.parametrize("size", sizes())
@pytest.mark.parametrize(
    ("wrap", "kind"),
    [(w, k) for w in WRAPS for k in KINDS if (w, k) != ("offloaded", "capturable")],
)
def test_a_run_on_devices_resumes_bit_for_bit(wrap, kind, size, ranks, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = WRAPS[wrap](nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 2)))
        optimizer = torch.optim.AdamW(model.parameters(), **KINDS[kind])
        return {"model": model, "optimizer": optimizer, "rng": shardkeep.RNG()}

    def train(state):
        for _ in range(2):
            state["model"](torch.randn(4, 8, device="cuda")).square().sum().backward()
            with torch.device("cpu"):
                state["optimizer"].step()
            state["optimizer"].zero_grad()
        held = [
            it for entry in state["optimizer"].state.values() for _, it in sorted(entry.items())
        ]
        return [(local(it), it.device.type) for it in (*state["model"].parameters(), *held)]

    def job(rank):
        train(old := build(1))
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(1, old)
            expected = train(old)
            checkpointer.resume(new := build(2))
        assert_same(train(new), expected)

    ranks.run(size, job)


@pytest.mark.parametrize("size", sizes())
def test_offloaded_state_with_one_moment_for_each_row_is_exact(size, ranks, tmp_path):
    def job(rank):
        old, new = (WRAPS["offloaded"](nn.Linear(4, 6, bias=False)) for _ in range(2))
        optimizers = [torch.optim.SGD(model.parameters()) for model in (old, new)]
        rows = DTensor.from_local(torch.arange(6.0), mesh(), [Replicate()]).cpu()
        optimizers[0].state[old.weight]["rows"] = rows
        shardkeep.save({"model": old, "optimizer": optimizers[0]}, tmp_path)
        shardkeep.restore(tmp_path, {"model": new, "optimizer": optimizers[1]})
        found = optimizers[1].state[new.weight]["rows"]
        assert_same(local(found), local(rows))
        assert found.device == new.weight.device

    ranks.run(size, job)


def on_second_device():
    gpu.need_devices(2)
    model = nn.Linear(4, 4, device="cuda:1")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return {"rng": shardkeep.RNG(), "model": model, "optimizer": optimizer, "best": None}


def reseed(device, seed):
    if gpu.IS_SIMULATED:
        simulator.generators[device].fill_(seed)
    else:
        torch.cuda.default_generators[device].manual_seed(seed)
    return torch.cuda.get_rng_state(device)


def test_the_generators_are_those_of_the_states_device_and_of_the_current_one(tmp_path):
    torch.ones(1, device="cuda:0")
    state = on_second_device()
    expected = [reseed(0, 3), reseed(1, 4)]
    shardkeep.save(state, tmp_path)
    reseed(0, 5), reseed(1, 6)
    shardkeep.restore(tmp_path, state)
    assert_same([torch.cuda.get_rng_state(device) for device in (0, 1)], expected)

    moved = {"rng": shardkeep.RNG(), "model": nn.Linear(4, 4, device="cuda:0")}
    shardkeep.restore(tmp_path, moved)
    assert_same(torch.cuda.get_rng_state(0), expected[1])


class Mine(shardkeep.RNG):
    pass


class Asking:
    def __init__(self):
        rng = shardkeep.RNG()
        self.state_dict, self.load_state_dict = rng.state_dict, rng.load_state_dict


@pytest.mark.parametrize("kind", [shardkeep.RNG, Mine, Asking])
def test_each_generator_goes_back_to_its_device_without_the_tensors(kind, tmp_path):
    torch.ones(1, device="cuda:0")
    state = on_second_device() | {"rng": kind()}
    expected = [reseed(0, 3), reseed(1, 4)]
    shardkeep.save(state, tmp_path)
    reseed(0, 5), reseed(1, 6)
    shardkeep.restore(tmp_path, {"rng": kind()})
    assert_same([torch.cuda.get_rng_state(device) for device in (0, 1)], expected)


@pytest.mark.simulated
def test_a_state_on_the_second_device_never_touches_the_first(tmp_path):
    old, new = on_second_device(), on_second_device()
    old["model"](torch.ones(4, device="cuda:1")).sum().backward()
    old["optimizer"].step()
    old["best"] = torch.ones(1 << 22, device="cuda:1")
    simulator.counters.contexts = 0b10
    simulator.reset()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        checkpointer.save(1, old)
        checkpointer.resume(new)
    shardkeep.export(old, tmp_path / "a.pt")
    assert simulator.counters.touched == 0b10 and new["best"].device == old["best"].device


@pytest.mark.simulated
def test_a_state_on_the_host_starts_no_device(tmp_path):
    simulator.counters.contexts = 0
    simulator.reset()
    shardkeep.save(state := {"weights": torch.ones(3), "rng": shardkeep.RNG()}, tmp_path)
    shardkeep.restore(tmp_path, state)
    assert simulator.counters.touched == 0


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "cpu"),
        ({"map_location": "cpu"}, "cpu"),
        ({"map_location": lambda storage, _: storage}, "cpu"),
        ({"map_location": {"cuda:0": "cuda:1"}}, "cuda:1"),
        ({"map_location": "cuda:1"}, "cuda:1"),
        ({"map_location": None}, "cuda:0"),
    ],
)
def test_lightnings_map_location_is_obeyed_for_a_directory(options, expected, tmp_path):
    saved = {key: {"it": torch.ones(2, device="cuda")} for key in ("state_dict", "callbacks")}
    shardkeep.save(saved := saved | {"host": torch.ones(1)}, tmp_path)
    found = (
        needs.module("shardkeep.launch.lightning")
        .ShardkeepIO()
        .load_checkpoint(tmp_path, **options)
    )
    assert_same(found, saved)
    assert found.pop("host").is_cpu != (options.get("map_location") == "cuda:1")
    assert {str(entry["it"].device) for entry in found.values()} == {expected}


@pytest.mark.simulated
@pytest.mark.parametrize("pins", [True, False])
def test_the_doctor_tries_the_device_and_says_if_memory_cannot_be_pinned(pins, tmp_path):
    from shardkeep.cli import doctor

    simulator.counters.pin_fails = not pins
    try:
        report = doctor.run(str(tmp_path), {}, 4, doctor.print_report)
    finally:
        simulator.reset()
    assert not report["error"] and report["ranks"][0]["device"] == "cuda:0"
    assert any("cannot be pinned on rank 0" in it for it in report["slow"]) != pins
