"""A save reuses what it worked out for the last one only while that is still true."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep
from shardkeep.saving import prepare
from tests.support.same import assert_same, warned


def first_state():
    base = torch.arange(32.0)
    return {
        "a": torch.randn(4, 4),
        "b": torch.randn(4, 4),
        "tied": {"one": base[:16], "two": base[:16]},
        "complex": torch.randn(4, dtype=torch.complex64),
        "note": "short",
        1: torch.randn(2),
    }


def at_the_old_address(state):
    storage = state.pop("a").untyped_storage()
    state["a"] = torch.empty(0).set_(storage, 0, (4, 4)).normal_()
    state.update({key: state.pop(key) for key in list(state) if key != "a"})


def rekeyed(state):
    state[True] = state.pop(1)


def regrown(state):
    """The same tensor, shape and strides, in other memory."""
    state["a"].resize_(1 << 16).normal_().resize_(4, 4)


CHANGES = {
    "a new tensor at the old address": at_the_old_address,
    "a new tensor elsewhere": lambda s: s.update(a=torch.randn(4, 4)),
    "a swap of two": lambda s: s.update(a=s["b"], b=s["a"]),
    "a swap of their memory": lambda s: torch.utils.swap_tensors(s["a"], s["b"]),
    "set_": lambda s: s["a"].set_(torch.randn(4, 4)),
    "data": lambda s: setattr(s["a"], "data", torch.randn(4, 4)),
    "a smaller size": lambda s: s["a"].resize_(2, 4),
    "another shape": lambda s: s["a"].resize_(2, 8),
    "a resize and back": regrown,
    "another dtype": lambda s: s.update(a=s["a"].view(torch.int32)),
    "other strides": lambda s: s["a"].t_(),
    "an expansion": lambda s: s.update(a=s["a"][:1].expand(4, 4)),
    "another offset": lambda s: s["tied"]["two"].as_strided_((16,), (1,), 8),
    "a lazy conjugate": lambda s: s.update(complex=s["complex"].conj()),
    "a lazy negation": lambda s: s.update(a=torch._neg_view(s["a"])),
    "a new tie": lambda s: s.update(b=s["a"]),
    "a broken tie": lambda s: s["tied"].update(two=torch.randn(16)),
    "a new key": lambda s: s["tied"].update(three=torch.randn(16)),
    "a renamed key": lambda s: s["tied"].update(deux=s["tied"].pop("two")),
    "a key of another type": rekeyed,
    "another container": lambda s: s.update(tied=list(s["tied"].values())),
    "a longer value": lambda s: s.update(note="long" * 9000),
    "a value for a tensor": lambda s: s.update(a=None),
}


def copied(tree):
    if isinstance(tree, dict):
        return {key: copied(item) for key, item in tree.items()}
    if isinstance(tree, list):
        return [copied(item) for item in tree]
    return tree.resolve_conj().resolve_neg().clone() if isinstance(tree, torch.Tensor) else tree


@pytest.mark.parametrize("reuse_unchanged", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_saves_is_saved(tmp_path, change, reuse_unchanged):
    state = first_state()
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=reuse_unchanged) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state)
        CHANGES[change](state)
        checkpointer.save(3, state)
    loaded = shardkeep.load(tmp_path)
    assert_same(loaded, copied(state))
    assert (loaded["a"] is loaded["b"]) == (change == "a new tie")


def test_two_tensors_that_trade_forms_are_saved(tmp_path):
    """The rows and the list of forms stay equal. Only which tensor has which form changes."""
    state = {"first": torch.randn(4), "a": torch.randn(4), "b": torch.randn(2, 8)}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        state.update(a=state["b"], b=state["a"])
        checkpointer.save(2, state)
    assert_same(shardkeep.load(tmp_path), state)


@pytest.mark.parametrize("view", [torch.t, torch.conj, torch._neg_view])
def test_a_view_does_not_take_the_form_of_a_flat_tensor_before_it(tmp_path, view):
    def build():
        flat, other = torch.randn(2, 4, 4, dtype=torch.complex64)
        return {"flat": flat, "view": view(other)}

    state, fresh = build(), build()
    shardkeep.save(state, tmp_path)
    assert_same(shardkeep.load(tmp_path), copied(state))
    shardkeep.restore(tmp_path, fresh)
    assert_same(fresh, state)


def test_a_warning_that_is_new_is_given_though_the_structure_is_equal(tmp_path):
    model, outside = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(3), requires_grad=False)
    state = {"model": model, "optimizer": torch.optim.SGD([*model.parameters(), outside])}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        outside.requires_grad_()
        with pytest.warns(shardkeep.CheckpointWarning, match="nowhere else in the state"):
            checkpointer.save(2, state)


def test_memory_that_is_freed_between_two_saves_is_refused(tmp_path):
    state = {"a": torch.ones(4), "b": torch.ones(8)[4:]}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, state)
        state["b"].untyped_storage().resize_(0)
        with pytest.raises(shardkeep.UnsupportedStateError, match=r"b is .* freed"):
            checkpointer.save(2, state)


def test_an_equal_structure_is_described_once_and_no_tensor_is_held(tmp_path, monkeypatch):
    described, describe = [], prepare.describe
    monkeypatch.setattr(prepare, "describe", lambda it: described.append(1) or describe(it))
    gc.disable()
    try:
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            for step in range(3):
                state = first_state()
                storage = weakref.ref(state["a"].untyped_storage())
                checkpointer.save(step, state)
                del state
                assert storage() is None
    finally:
        gc.enable()
    assert len(described) == 1


def test_another_placement_of_the_same_local_tensors_is_saved(ranks, tmp_path):
    def job(rank):
        mesh, local = dist.init_device_mesh("cpu", (2,)), torch.arange(4.0).view(2, 2) + 10 * rank
        turned = dist.DeviceMesh("cpu", [1, 0])
        expected = []
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            for step, dim in enumerate((0, 0, 1)):
                state = {"x": DTensor.from_local(local, mesh, [Shard(dim)])}
                checkpointer.save(step, state)
                expected.append(state["x"].full_tensor())
            checkpointer.save(3, {"x": DTensor.from_local(local, turned, [Shard(1)])})
            expected.append(expected[-1].roll(2, 1))
            checkpointer.save(4, {"x": distribute_tensor(expected[0], mesh, [Replicate()])})
        return [*expected, expected[0]]

    for step, expected in enumerate(ranks.run(2, job)[0]):
        assert_same(shardkeep.load(tmp_path, step=step)["x"], expected)


def test_equal_local_tensors_that_are_cut_differently_keep_their_own_forms(ranks, tmp_path):
    def job(rank):
        mesh, turned = dist.init_device_mesh("cpu", (2,)), dist.DeviceMesh("cpu", [1, 0])
        strided = _StridedShard(1, split_factor=2)
        ways = {  # On rank 0, all but the last have a local tensor of shape (2, 2).
            "rows": (mesh, Shard(0), (4, 2)),
            "rows of another mesh": (turned, Shard(0), (4, 2)),
            "fewer rows": (mesh, Shard(0), (3, 2)),
            "columns": (mesh, Shard(1), (2, 4)),
            "two boxes": (mesh, strided, (2, 4)),
            "two boxes again": (mesh, strided, (2, 4)),
            "one column": (mesh, Shard(1), (4, 2)),
        }
        torch.manual_seed(0)
        whole = {name: torch.randn(shape) for name, (_, _, shape) in ways.items()}
        state = {
            name: distribute_tensor(whole[name], on, [placement], src_data_rank=None)
            for name, (on, placement, _) in ways.items()
        }
        shardkeep.save(state, tmp_path)
        return whole

    whole = ranks.run(2, job)[0]
    assert_same(shardkeep.load(tmp_path), whole)


def test_a_plan_that_was_made_for_a_failed_save_reaches_the_next(ranks, tmp_path):
    def job(rank):
        weight = torch.nn.Parameter(torch.zeros(4), requires_grad=False)
        fresh = {"weight": torch.full((4,), -1.0)}
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            checkpointer.save(1, {"weight": weight})
            weight += rank
            with pytest.raises(shardkeep.CheckpointWarning, match="differ between ranks"):
                checkpointer.save(2, {"weight": weight})
            with warned():
                checkpointer.save(3, {"weight": weight})
            checkpointer.resume(fresh)
        return fresh["weight"].tolist()

    assert ranks.run(2, job) == [[0.0] * 4, [1.0] * 4]


def test_replicas_that_drift_apart_and_a_change_on_one_rank_are_saved(ranks, tmp_path):
    def job(rank):
        state, found = {"x": torch.arange(20_000.0).view(100, 200)}, []
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            for step in range(5):
                if rank and step in (1, 2):
                    state["x"] += (-1) ** step
                if rank and step == 3:
                    state["x"] = state["x"].T.contiguous().T
                checkpointer.save(step, state)
                fresh = {"x": torch.zeros(100, 200)}
                checkpointer.resume(fresh)
                found.append(torch.equal(fresh["x"], state["x"]))
        return found

    assert ranks.run(2, job) == [[True] * 5] * 2


def test_fsdp2_may_pad_its_parameters_anew_between_saves(ranks, tmp_path):
    def job(rank):
        model = torch.nn.Linear(3, 5)  # Five rows on two ranks leave one rank with padding.
        fully_shard(model)
        expected, addresses = [], set()
        with shardkeep.Checkpointer(tmp_path) as checkpointer:
            for step in range(4):
                if step == 1:  # Unpadded tensors, which FSDP2 copies into padded memory.
                    doubled = {name: 2 * it for name, it in model.state_dict().items()}
                    model.load_state_dict(doubled, assign=True)
                if step == 2:
                    model.double().float()
                if step == 3:
                    model(torch.ones(1, 3)).sum().backward()
                    torch.optim.SGD(model.parameters(), lr=1).step()
                checkpointer.save(step, {"model": model})
                expected.append({k: it.full_tensor() for k, it in model.state_dict().items()})
                addresses.add(model.weight.to_local().data_ptr())
        return expected, len(addresses)

    expected, addresses = ranks.run(2, job)[1]
    assert addresses > 1
    for step, weights in enumerate(expected):
        assert_same(dict(shardkeep.load(tmp_path, step=step, only="model")), weights)
