"""A run that turns to NaN keeps its last healthy checkpoints, and goes back to them."""

import copy
import shutil
import types
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import shardkeep
from shardkeep import CheckpointWarning, CorruptCheckpointError
from tests.support import faults, layouts
from tests.support.same import assert_same

NAN, INF = float("nan"), float("inf")
quiet = pytest.mark.filterwarnings("ignore:.*has diverged")


def training(seed=0, kind=torch.optim.AdamW):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.01)}


def train(state, step):
    inputs = torch.randn(5, 3, generator=torch.Generator().manual_seed(step))
    state["model"](inputs).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def spoil(state, value=NAN):
    state["model"][0].weight.data[1, 2] = value


def run(root, steps, nan_at=None, state=None, resume=(), **options):
    """Resume, and train and save each step. Returns the state."""
    state = state or training()
    with shardkeep.Checkpointer(root, **options) as checkpointer:
        checkpointer.resume(state, **dict(resume))
        for step in steps:
            train(state, step)
            if step == nan_at:
                spoil(state)
            checkpointer.save(step, state, metrics={"loss": -step})
    return state


def marks(root, **options):
    found = shardkeep.checkpoints(root, all=True, **options)
    return [(it.step, *sorted(it.marks)) for it in found]


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_nan_rotates_no_healthy_checkpoint_out_and_the_run_goes_on_from_the_last(
    tmp_path, on_disk
):
    where = {} if on_disk else {"filesystem": faults.Objects({})}
    root, policy = tmp_path / "run" if on_disk else "root", {"keep_last": 2, **where}
    with pytest.warns(
        CheckpointWarning, match="Step 4 has diverged: model/0.weight turned"
    ) as caught:
        run(root, range(1, 10), nan_at=4, **policy)
    assert len(caught) == 1
    assert marks(root, **where) == [(2,), (3,), (9, "diverged")]

    with pytest.warns(CheckpointWarning, match="Fell back to step 3.* Step 9 has diverged"):
        run(root, range(4, 10), **policy)
    assert marks(root, **where) == [(9, "abandoned", "diverged"), (8,), (9,)]
    resumed = run(root, [10], **policy)
    assert marks(root, **where) == [(9,), (10,)]
    unbroken = run(tmp_path / "unbroken", range(1, 11))
    assert_same(resumed["model"].state_dict(), unbroken["model"].state_dict())


@quiet
def test_a_diverged_checkpoint_is_neither_a_milestone_nor_the_best(tmp_path):
    run(tmp_path, range(1, 10), nan_at=4, keep_every=2, keep_best=("loss", "min", 1))
    assert marks(tmp_path) == [(2,), (3, "best"), (9, "diverged")]
    assert shardkeep.verify(tmp_path, step="best").marks == {"best"}


@quiet
def test_with_no_rule_all_stay_and_a_follower_passes_over_the_diverged(tmp_path):
    run(tmp_path, range(1, 40), nan_at=3)
    assert len(marks(tmp_path)) == 39
    assert [it.step for it in shardkeep.follow(tmp_path, timeout=0)] == [1, 2]
    assert shardkeep.restore(tmp_path, training()).step == 2


def moment(state, name):
    return state["optimizer"].state[state["model"][0].weight][name]


CHANGES = {
    "a parameter's infinity": (lambda it: spoil(it, -INF), "model/0.weight"),
    "a NaN moment": (lambda it: moment(it, "exp_avg").fill_(NAN), "optimizer/state/.+/exp_avg"),
    "an infinite moment": (lambda it: moment(it, "exp_avg_sq").fill_(INF), None),
    "a buffer": (lambda it: it["model"][1].running_var.fill_(NAN), None),
    "another tensor": (lambda it: it["loss"].fill_(NAN), None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("plain", [(), ("model",), ("model", "optimizer")])
def test_only_what_training_cannot_survive_counts(tmp_path, change, plain):
    def saved():
        return state | {key: state[key].state_dict() for key in plain}

    (apply, named), state = CHANGES[change], training() | {"loss": torch.zeros(())}
    train(state, 1)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, saved())
        apply(state)
        with pytest.warns(CheckpointWarning, match=named) if named else warnings.catch_warnings():
            result = checkpointer.save(2, saved()).result()
    assert result.marks == ({"diverged"} if named else set())


def test_a_state_of_copies_diverges_by_its_optimizer(tmp_path):
    state = training()
    with pytest.warns(CheckpointWarning, match="optimizer/state/0/exp_avg"):
        for step in (1, 2, 3):
            train(state, step)
            saved = {key: copy.deepcopy(value.state_dict()) for key, value in state.items()}
            shardkeep.save(saved, tmp_path, step=step)
            spoil(state)
    assert marks(tmp_path) == [(1,), (3, "diverged")]


@quiet
def test_weights_alone_in_a_wrappers_state_dict_are_known_for_parameters(tmp_path):
    state = training(kind=torch.optim.SGD)
    wrapper = types.SimpleNamespace(state_dict=state["model"].state_dict, load_state_dict=print)
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"app": wrapper})
        spoil(state)
        assert checkpointer.save(2, {"app": wrapper}).result().marks == {"diverged"}


@pytest.mark.parametrize("way", ["in one job", "after a resume", "at a fixed path"])
def test_a_parameter_that_is_infinite_when_it_is_added_has_not_diverged(tmp_path, way):
    state = training()
    if way == "at a fixed path":
        shardkeep.save(state, tmp_path, step=1)
        shardkeep.save(state | {"teacher": masked()["model"]}, tmp_path, step=2)
    else:
        run(tmp_path, [1] * (way == "after a resume"), keep_last=1)
        with shardkeep.Checkpointer(tmp_path, keep_last=1) as checkpointer:
            checkpointer.resume(state) or checkpointer.save(1, state)
            checkpointer.save(2, state | {"teacher": masked()["model"]})
    assert marks(tmp_path) == [(2,)]


@quiet
def test_a_run_that_diverged_unscanned_is_told_so_and_keeps_its_older_checkpoints(tmp_path):
    run(tmp_path, [1, 2, 3], nan_at=3, state=masked(), keep_last=3, check_finite=False)
    with pytest.warns(CheckpointWarning, match="Step 3 was saved without a check.* after step 1"):
        run(tmp_path, [4, 5], state=masked(), keep_last=3)
    assert marks(tmp_path) == [(1,), (2,), (3,), (5, "diverged")]


@quiet
def test_a_fixed_path_compares_with_a_save_that_was_not_scanned(tmp_path):
    shardkeep.save(state := masked(), tmp_path, step=1, check_finite=False)
    spoil(state)
    for step in (2, 3):
        shardkeep.save(state, tmp_path, step=step)
    assert marks(tmp_path) == [(1,), (3, "diverged")]
    shardkeep.save(masked(), tmp_path, step=4)
    assert marks(tmp_path) == [(4,)]


@quiet
def test_a_nan_that_a_resume_has_skipped_is_not_taken_to_be_intended(tmp_path):
    run(tmp_path, [1], state=(state := training()), keep_last=1)
    spoil(state)
    with shardkeep.Checkpointer(tmp_path, keep_last=1) as checkpointer:
        checkpointer.resume(state, skip=["model/0.weight"])
        assert checkpointer.save(2, state).result().marks == {"diverged"}


@quiet
def test_a_deletion_that_a_pin_has_delayed_is_decided_again(tmp_path):
    state = training()
    with shardkeep.Checkpointer(tmp_path, keep_last=1) as checkpointer:
        shardkeep.pin(first := checkpointer.save(1, state).result())
        second = checkpointer.save(2, state).result()
        checkpointer.wait()
        faults.flip(Path(second, "rank-00000-0.shard"))
        assert isinstance(faults.outcome(shardkeep.verify, second), CorruptCheckpointError)
        shardkeep.unpin(first)
        spoil(state)
        checkpointer.save(3, state)
    assert marks(tmp_path) == [(1,), (2, "damaged"), (3, "diverged")]


@quiet
def test_a_fixed_path_keeps_its_healthy_save_until_there_is_another(tmp_path):
    state = training()
    shardkeep.save(state, tmp_path)
    spoil(state)
    for _ in range(3):
        shardkeep.save(state, tmp_path)
    assert marks(tmp_path) == [(0,), (0, "diverged")]
    assert shardkeep.restore(tmp_path, training()).marks == set()
    shardkeep.save(training(), tmp_path)
    assert marks(tmp_path) == [(0,)]
    shardkeep.save(state, tmp_path, check_finite=False)
    assert shardkeep.load(tmp_path)["model"]["0.weight"].isnan().any() and marks(tmp_path) == [(0,)]


def test_a_renamed_parameter_that_turns_nan_before_the_first_save_has_diverged(tmp_path):
    state = training(kind=torch.optim.SGD)
    with shardkeep.Checkpointer(tmp_path, keep_last=1) as checkpointer:
        checkpointer.save(1, {"net": state["model"], "optimizer": state["optimizer"]})
    with pytest.warns(CheckpointWarning, match="Step 2 has diverged: model/0.weight"):
        run(tmp_path, [2], 2, state, {"rename": {"net/": "model/"}}, keep_last=1)
    assert marks(tmp_path) == [(1,), (2, "diverged")]


@pytest.mark.parametrize("is_spoiled", [False, True])
@pytest.mark.filterwarnings("ignore:.*(has diverged|weight_norm|torch.jit)")
@pytest.mark.parametrize("way", ["a wrapper's prefix", "a load hook"])
def test_so_has_one_that_came_back_under_another_name(tmp_path, way, is_spoiled):
    saved, live = nn.Linear(2, 2), nn.Linear(2, 2)
    if way == "a load hook":
        nn.utils.weight_norm(saved), nn.utils.parametrizations.weight_norm(live)
    saved.mask, live.mask = (nn.Parameter(torch.tensor([0, -INF])) for _ in range(2))
    if way == "a wrapper's prefix":
        saved = {f"module.{name}": it for name, it in saved.named_parameters()}
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, {"model": saved})
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume({"model": live})
        if is_spoiled:
            next(it for it in live.parameters() if it.ndim == 2).data.fill_(NAN)
        checkpointer.save(2, {"model": live})
    assert marks(tmp_path) == [(1,), (2, "diverged") if is_spoiled else (2,)]


@quiet
def test_a_diverged_copy_does_not_bury_the_backups_in_another_root(tmp_path):
    run(tmp_path / "run", [1, 2], nan_at=2)
    shardkeep.copy(tmp_path / "run", tmp_path / "backups", step=1)
    with pytest.raises(shardkeep.UsageError, match=r"has diverged.* not continue from step 1"):
        shardkeep.copy(tmp_path / "run", tmp_path / "backups")
    assert marks(tmp_path / "backups") == [(1,)]
    assert shardkeep.copy(tmp_path / "run", tmp_path / "new").marks == {"diverged"}


def masked(name="mask"):
    state = training(kind=torch.optim.SGD)
    state["model"].register_parameter(name, nn.Parameter(torch.tensor([0, -INF])))
    return state


@pytest.mark.parametrize(
    "first_job", ["checks", "does not check", "has no mask", "has another name"]
)
def test_a_parameter_that_is_infinite_by_design_raises_no_alarm_and_hides_no_nan(
    tmp_path, first_job
):
    first = {"has no mask": training(kind=torch.optim.SGD), "has another name": masked("old")}
    resume = {
        "has no mask": {"strict": False},
        "has another name": {"rename": {"model/old": "model/mask"}},
    }
    run(
        tmp_path,
        [1, 2],
        state=first.get(first_job, masked()),
        check_finite=first_job != "does not check",
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(tmp_path, [3, 4], nan_at=4, state=masked(), resume=resume.get(first_job, {}))
    assert marks(tmp_path) == [(1,), (2,), (3,), (4, "diverged")]
    assert "diverged: model/0.weight turned" in str(caught[-1].message)


@quiet
def test_the_first_save_after_an_unscanned_checkpoint_can_diverge(tmp_path):
    run(tmp_path, [1], keep_last=1, check_finite=False)
    run(tmp_path, [2, 3], nan_at=2, keep_last=1)
    assert marks(tmp_path) == [(1,), (3, "diverged")]


@quiet
def test_a_frozen_nan_that_is_linked_and_not_written_again_still_counts(tmp_path):
    state = {"model": nn.Linear(100, 100)}
    with shardkeep.Checkpointer(tmp_path, reuse_unchanged=True) as checkpointer:
        checkpointer.save(0, state)
        state["model"].weight.data[5, 5] = NAN
        results = [checkpointer.save(step, state).result() for step in range(1, 6)]
    assert Path(results[-1].path, "rank-00000-0.shard").stat().st_nlink > 1
    assert all("diverged" in it.marks for it in results)


@quiet
@pytest.mark.parametrize("at", [0, 262_143, 262_144, 2_097_152, 2_999_999])
def test_a_single_nan_is_found_anywhere_in_a_large_tensor(tmp_path, at):
    state = {"weights": nn.Parameter(torch.ones(3_000_000))}
    with shardkeep.Checkpointer(tmp_path, staging_bytes=None if at % 2 else 1 << 20) as job:
        job.save(1, state)
        state["weights"].data[at] = NAN
        assert job.save(2, state).result().marks == {"diverged"}


@pytest.fixture
def diverged(tmp_path):
    with pytest.warns(CheckpointWarning, match="has diverged"):
        run(tmp_path / "run", [1, 2, 3], nan_at=2, keep_last=1)
    return tmp_path / "run"


@pytest.mark.parametrize("call", ["load", "export", "verify", "pin", "copy", "restore"])
def test_a_call_that_takes_a_diverged_checkpoint_says_so(diverged, tmp_path, call):
    second = {"export": [tmp_path / "a.pt"], "copy": [tmp_path / "b"], "restore": [training()]}
    with pytest.warns(CheckpointWarning, match=r"step-00000003\S+ has diverged: model/0.weight"):
        step = {"step": 3} if call == "restore" else {}
        getattr(shardkeep, call)(diverged, *second.get(call, ()), **step)
    if call == "copy":
        assert marks(tmp_path / "b") == [(3, "diverged")]


@quiet
def test_going_on_from_a_diverged_step_does_not_make_it_healthy(diverged):
    run(diverged, [4, 5], resume={"step": 3}, keep_last=1)
    assert marks(diverged) == [(1,), (5, "diverged")]


def test_without_the_check_a_marked_checkpoint_is_resumed_like_any_other(diverged):
    state = run(diverged, [4], keep_last=1, check_finite=False)
    assert marks(diverged) == [(4,)] and state["model"][0].weight.isnan().any()


def test_with_no_healthy_checkpoint_left_a_resume_neither_takes_nan_nor_starts_afresh(diverged):
    shutil.rmtree(min(diverged.glob("step-*")))
    with pytest.raises(CorruptCheckpointError, match=r"No healthy .* model/0.weight.*`step=`"):
        run(diverged, [])


@pytest.mark.parametrize(
    "name",
    [
        it if it in ("ddp-2", "fsdp2-3") else pytest.param(it, marks=pytest.mark.slow)
        for it in layouts.LAYOUTS
    ],
)
def test_a_nan_on_one_rank_warns_on_all_under_any_layout(name, ranks, tmp_path):
    def job(rank):
        trained = layout()
        if not trained.takes_part:
            return True
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with shardkeep.Checkpointer(tmp_path, keep_last=1, **trained.options) as checkpointer:
                trained.train(1)
                checkpointer.save(1, trained.state)
                if rank == size - 1 or (name, rank) == ("hsdp-4", 1):  # Either replica may write.
                    models = getattr(trained, "parts", None) or [trained.model]
                    shards = (getattr(p, "_local_tensor", p).data for p in models[0].parameters())
                    max(shards, key=torch.numel).fill_(NAN)
                checkpointer.save(2, trained.state)
                resumed = checkpointer.resume(layout(1).state)
        return resumed.step == 1 and any(
            "Step 2 has diverged: model/" in str(it.message) for it in caught
        )

    layout, size = layouts.LAYOUTS[name]
    assert all(ranks.run(size, job))
    assert marks(tmp_path) == [(1,), (2, "diverged")]
