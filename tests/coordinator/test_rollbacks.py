"""Retention and the fallback follow the lineage, also on roots that 0.1.0 wrote."""

import errno
import os
import random
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import shardkeep
from shardkeep import CheckpointWarning, CorruptCheckpointError
from shardkeep.cli import attempts
from shardkeep.shard_io.read import read_back
from shardkeep.shard_io.storage.paths import locate
from tests.released import histories
from tests.released.histories import BEST, blank, play, state_of
from tests.support import faults, sweeps
from tests.support.faults import steps_in
from tests.support.same import assert_same

DATA, RECORD = "rank-00000-0.shard", "commit.msgpack"


@pytest.fixture(autouse=True)
def quickly():
    with faults.system_calls(faults.without_syncing):
        yield


@pytest.fixture(scope="module")
def roots_of_0_1(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(histories.ARCHIVE, folder)
    return folder


@pytest.fixture(params=["current code", "0.1.0"])
def write_history(request, tmp_path, roots_of_0_1):
    """A function that makes `tmp_path` the root of one of `histories.HISTORIES`."""
    if request.param == "0.1.0":
        return lambda name: shutil.copytree(roots_of_0_1 / name, tmp_path, dirs_exist_ok=True)
    return lambda name: histories.HISTORIES[name](tmp_path)


def restored(source):
    """The step that `source` restores, all of it exactly."""
    state = blank()
    step = shardkeep.restore(source, state).step
    assert_same(state, state_of(step))
    return step


def harm(root, step, file=DATA, at=20):
    faults.flip(min(Path(root).glob(f"step-{step:08d}-*")) / file, at)


def fallback(root):
    with pytest.warns(CheckpointWarning, match="Fell back"):
        return restored(root)


def marks(root):
    return [(row["step"], *row["marks"]) for row in attempts.listing(locate(root))]


def test_abandoned_checkpoints_do_not_count_and_go_in_the_end(tmp_path):
    play(tmp_path, 100, 200, 300, -100, 150, keep_last=3)
    assert marks(tmp_path) == [(100,), (200, "abandoned"), (300, "abandoned"), (150,)]
    play(tmp_path, 160, keep_last=3)
    assert steps_in(tmp_path) == [100, 300, 150, 160]
    play(tmp_path, 170, keep_last=3)
    assert steps_in(tmp_path) == [150, 160, 170]


def test_a_deletion_that_failed_is_called_off_by_a_rollback_to_that_checkpoint(tmp_path):
    with shardkeep.Checkpointer(tmp_path, keep_last=2) as job:
        with faults.system_calls(faults.failing(lambda name, _: name == "unlink")):
            for step in (1, 2, 3):
                job.save(step, state_of(step))
            job.resume(blank(), step=1)
        job.save(4, state_of(4))
    assert steps_in(tmp_path) == [1, 3, 4]


def test_a_checkpoint_names_its_parent_and_equality_ignores_it(tmp_path):
    play(tmp_path, 1, 2, -1, 3)
    first, second, third = shardkeep.checkpoints(tmp_path, all=True)
    assert [it.parent for it in (first, second, third)] == [None, *[Path(first.path).name] * 2]
    assert third == shardkeep.Checkpoint(**vars(third) | {"parent": None})


@pytest.mark.parametrize("file", [DATA, RECORD])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("step", [150, 350])
def test_the_fallback_goes_to_the_parent(tmp_path, write_history, file, restart, step):
    write_history(f"rollback, step {step}, restart {restart}")
    harm(tmp_path, step, file)
    assert fallback(tmp_path) == 100
    with pytest.raises(CorruptCheckpointError, match=r"newest first: \S+step-00000100[^,]*$"):
        shardkeep.load(tmp_path)


@faults.goes_back_again
def test_the_claim_tells_the_lineage_of_a_record_that_is_wiped_out(tmp_path):
    with shardkeep.Checkpointer(tmp_path) as job:
        for step in (1, 2, 3):
            job.save(step, state_of(step))
        job.resume(blank(), step=1)
        Path(job.save(4, state_of(4)).result().path, RECORD).write_bytes(b"")
        job.resume(blank(), step=3)  # A later branch point, from which nothing commits.
        with faults.system_calls(faults.failing(faults.shard_sync)):
            job.save(5, state_of(5))
            faults.outcome(job.wait)
    assert fallback(tmp_path) == 1


def test_the_lineage_is_followed_where_checkpoints_between_were_pruned(tmp_path, write_history):
    write_history("pruned after a rollback")
    for step in (14, 15):
        play(tmp_path, step, keep_every=10)
    assert marks(tmp_path) == [(10,), (20, "abandoned"), (30, "abandoned"), (15,)]
    play(tmp_path, 41, 42, keep_every=10)
    harm(tmp_path, 42)
    assert fallback(tmp_path) == 10


def test_a_guess_about_a_root_of_0_1_never_refuses_a_fallback(tmp_path, roots_of_0_1):
    shutil.copytree(roots_of_0_1 / "lower step after a pruned parent", tmp_path, dirs_exist_ok=True)
    harm(tmp_path, 5)
    assert fallback(tmp_path) == 20


@faults.goes_back_again
def test_with_the_whole_lineage_damaged_resume_names_the_abandoned_and_takes_none(
    tmp_path, write_history
):
    write_history("step 2 abandoned")
    harm(tmp_path, 3), harm(tmp_path, 1)
    with pytest.raises(CorruptCheckpointError, match=r"abandoned.*step-00000002.*`step=`"):
        play(tmp_path)
    play(tmp_path, -2, 4)
    assert marks(tmp_path) == [(1, "damaged"), (2,), (3, "abandoned", "damaged"), (4,)]


def test_the_fallback_never_goes_to_another_run(tmp_path, write_history):
    write_history("two runs")
    harm(tmp_path, 3)
    with pytest.raises(CorruptCheckpointError, match="of another run: step-00000001"):
        play(tmp_path)


@faults.goes_back_again
def test_a_damaged_step_names_the_earlier_save_of_it(tmp_path):
    play(tmp_path, 1, 2, -1, 2)
    _, earlier, later = shardkeep.checkpoints(tmp_path, all=True)
    faults.flip(Path(later.path, DATA), 20)
    with pytest.raises(CorruptCheckpointError, match=rf"{earlier.path}\..*`shardkeep.restore`"):
        play(tmp_path, -2)
    with pytest.raises(CorruptCheckpointError, match=rf"newest first: {earlier.path}\."):
        shardkeep.load(tmp_path, step=2)
    assert restored(earlier.path) == 2


def test_a_fixed_path_falls_back_to_a_save_that_was_not_yet_deleted(tmp_path):
    older = shardkeep.save(state_of(7), tmp_path / "best", step=7).path
    shutil.copytree(older, tmp_path / "copy")
    shardkeep.save(state_of(2), tmp_path / "best", step=2)
    os.rename(tmp_path / "copy", older)
    harm(tmp_path / "best", 2)
    assert fallback(tmp_path / "best") == 7


def test_an_abandoned_best_does_not_displace_the_lineages(tmp_path, write_history):
    write_history("best abandoned")
    for step in (3, 4, 5):
        play(tmp_path, step, keep_last=2, keep_best=BEST)
    assert marks(tmp_path) == [(2, "abandoned"), (2, "best"), (4,), (5,)]


def test_a_damaged_best_does_not_displace_its_intact_replacement(tmp_path):
    play(tmp_path, 1, (2, 1), keep_last=2, keep_best=BEST)
    harm(tmp_path, 2)
    for moves in ([], [(2, 1)]):  # The first job finds the damage, and ends before it saves.
        with pytest.warns(CheckpointWarning, match="Fell back"):
            play(tmp_path, *moves, keep_last=2, keep_best=BEST)
    play(tmp_path, 3, 4, keep_last=2, keep_best=BEST)
    assert marks(tmp_path) == [(2, "abandoned", "damaged"), (2, "best"), (3,), (4,)]


@pytest.mark.parametrize("finder", ["resume", "verify", "load", "restore", "export", "copy"])
def test_damage_in_the_lineage_is_remembered_until_it_is_mended_and_resumed(tmp_path, finder):
    policy, other = {"keep_last": 2, "keep_best": BEST}, tmp_path / "other.pt"
    play(tmp_path, (1, 1), (2, 2), **policy)
    harm(tmp_path, 1)
    with pytest.raises(CorruptCheckpointError):
        if finder == "resume":
            play(tmp_path, -1)
        else:
            second = {"restore": [blank()], "export": [other], "copy": [other]}.get(finder, [])
            getattr(shardkeep, finder)(tmp_path, *second, step=1)
    play(tmp_path, 4, 5, **policy)
    assert marks(tmp_path) == [(1, "damaged"), (2, "best"), (4,), (5,)]
    harm(tmp_path, 1)  # The same bit again.
    play(tmp_path, -1, 6, **policy)
    assert marks(tmp_path)[0] == (1, "best")


def test_a_resume_with_differences_does_not_clear_the_mark_of_damage(tmp_path):
    state = {"small": 1, "large": np.zeros(1 << 20)}
    with shardkeep.Checkpointer(tmp_path) as job:
        job.save(1, state).result()
        harm(tmp_path, 1, at=6 << 20)
        with pytest.raises(CorruptCheckpointError):
            job.resume(state)
        with (
            pytest.warns(CheckpointWarning, match="The rest was restored"),
            pytest.warns(CheckpointWarning, match="has been found damaged"),
        ):
            job.resume({"small": 0, "renamed": state["large"]}, strict=False)
        job.save(2, state)
    assert marks(tmp_path) == [(1, "damaged"), (2,)]


def test_a_resume_falls_back_in_a_root_that_it_may_not_write(tmp_path):
    def read_only(name, path, act):
        is_read = name in ("stat", "scandir", "close") or (
            name == "open" and not act.args[1] & os.O_WRONLY
        )
        return act() if is_read else faults.refuse(errno.EROFS)

    play(tmp_path, 1, 2)
    harm(tmp_path, 2)
    with faults.system_calls(read_only), pytest.warns(CheckpointWarning, match="Fell back"):
        play(tmp_path)


@pytest.mark.parametrize(
    ("earlier", "later", "named", "left"),
    [
        ("every 3", {"keep_every": 5}, "3, 6", [8]),
        ("last 3", {"keep_last": 1}, "4, 5, 6", [8]),
        ("best", {"keep_best": ("loss", "max", 1)}, "1", [8]),
        ("last 1, every 2", {"keep_every": np.int64(4)}, "2, 6", [4, 8]),
    ],
)
def test_what_earlier_rules_kept_is_named_a_save_before_it_goes(
    tmp_path, write_history, earlier, later, named, left
):
    write_history(f"six steps, {earlier}")
    kept = steps_in(tmp_path)
    with shardkeep.Checkpointer(tmp_path, **later) as job:
        job.resume(blank())
        with pytest.warns(CheckpointWarning, match=f"has kept step {named} under"):
            job.save(7, state_of(7), metrics={"loss": 7})
        job.wait()
        assert set(steps_in(tmp_path)) >= {*kept[:-1], *map(int, named.split(","))}
        job.save(8, state_of(8), metrics={"loss": 8})
    assert steps_in(tmp_path) == left


@pytest.mark.parametrize("moves", [[4], [-1, 3]])
def test_a_milestone_that_other_rules_kept_is_named_if_its_step_may_be_saved_again(tmp_path, moves):
    play(tmp_path, (1, 2), (4, 1), keep_last=2, keep_best=BEST)
    with pytest.warns(CheckpointWarning, match="has kept step 1, 4 "):
        play(tmp_path, *moves, keep_every=2)
    assert steps_in(tmp_path)[:2] == [1, 4]


def test_a_job_spares_only_once_even_if_its_own_record_is_damaged(tmp_path):
    play(tmp_path, 1, 2, keep_last=2)
    with shardkeep.Checkpointer(tmp_path, keep_last=1) as job:
        job.resume(blank())
        with pytest.warns(CheckpointWarning, match="has kept step 1, 2 "):
            job.save(3, state_of(3)).result()
        harm(tmp_path, 3, RECORD)
        job.resume(blank(), step=2)
        job.save(4, state_of(4))
    assert not list(tmp_path.glob("step-0000000[12]-*"))


def test_a_runs_first_rule_warns_before_it_deletes(tmp_path):
    play(tmp_path, 1, 2)
    with pytest.warns(CheckpointWarning, match="1, 2 under no rule"):
        play(tmp_path, 3, keep_last=1)
    assert steps_in(tmp_path) == [3]


def test_rules_that_keep_no_less_give_no_warning(tmp_path, write_history):
    write_history("seven steps under every rule")
    play(tmp_path, 8, keep_last=3, keep_every=2, keep_best=("loss", "min", 1 << 70))
    play(tmp_path, 9)
    assert steps_in(tmp_path)[-3:] == [7, 8, 9]


def kept_regardless_of_lineage(saves, keep_last):
    """Of `(step, loss)` pairs, oldest first: the last ones, the multiples of 4 and the best."""
    multiples = {save[0]: save for save in saves if save[0] % 4 == 0}
    kept = {*saves[-keep_last:], *multiples.values(), min(saves, key=lambda save: save[1])}
    return [save for save in saves if save in kept]


@pytest.mark.parametrize("seed", [0, *map(sweeps.slow, range(1, 4))])
@faults.goes_back_again
def test_following_the_lineage_deletes_nothing_sooner_than_ignoring_it(tmp_path, seed):
    def saves():
        return [(row["step"], row["metrics"]["loss"]) for row in attempts.listing(locate(tmp_path))]

    chance = random.Random(seed)
    policy = {"keep_last": chance.randint(1, 3), "keep_every": 4, "keep_best": BEST}
    play(tmp_path, 1, 2, 3, **policy)
    for _ in range(8):
        expected = saves()
        start = chance.choice([expected[-1], chance.choice(expected)])[0]
        new = [(start + n, chance.random()) for n in range(1, chance.randint(2, 4))]
        for save in new:
            expected = kept_regardless_of_lineage([*expected, save], policy["keep_last"])
        play(tmp_path, -start, *new, **policy)
        assert set(saves()) >= set(expected)


def test_records_do_not_grow_with_restarts_or_with_rollbacks_that_have_been_pruned(tmp_path):
    for _ in range(12):
        play(tmp_path, 1, keep_last=3)
    play(tmp_path, *[move for n in range(3, 30) for move in (n, 99, -n)], 100, keep_last=3)
    records = [
        Path(shardkeep.checkpoints(tmp_path)[-1].path, RECORD),
        *tmp_path.glob("writers/*-*"),
    ]
    assert max(it.stat().st_size for it in records) < 1000


def test_no_abandoned_checkpoint_returns_to_the_lineage_after_many_rollbacks(tmp_path):
    play(tmp_path, *[move for n in range(1, 70) for move in (n, 99, -n)], 100)
    assert [it.step for it in shardkeep.checkpoints(tmp_path)] == [*range(1, 70), 100]


def test_requests_grow_no_faster_than_the_root_and_a_later_save_makes_few():
    def requests(size):
        objects, verbs = {}, []
        for step in range(size):
            play("root", step, filesystem=faults.Objects(objects), keep_every=1)
        store = faults.Objects(objects, lambda verb, path, act: verbs.append(verb) or act())
        with shardkeep.Checkpointer("root", filesystem=store, keep_last=1) as job:
            job.resume(blank())
            counts = []
            for step in range(size, size + 4):
                job.save(step, state_of(step))
                job.wait()
                counts.append(len(verbs) - sum(counts))
        return counts

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        small, large = requests(3), requests(30)
    assert large[0] <= 10 * small[0] and large[-1] == small[-1] <= 26


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("checkpoint-500/trainer_state.json", "checkpoint-500/"),
        ("step-100/.metadata", "step-100/.metadata"),
        ("last.ckpt", "last.ckpt"),
        ("model_3.pth", "model_3.pth"),
        ("checkpoints/epoch_2/model.safetensors", "epoch_2/model.safetensors"),
        ("lightning_logs/version_0/checkpoints/epoch=1.ckpt", "epoch=1.ckpt"),
        ("dump/__0_0.distcp", "dump/__0_0.distcp"),
    ],
)
def test_a_root_with_only_another_tools_checkpoints_warns_on_every_rank(tmp_path, file, named):
    def resume(rank, group):
        with shardkeep.Checkpointer(tmp_path, process_group=group) as job:
            return job.resume(blank())

    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    with pytest.warns(CheckpointWarning, match=rf"{named}\..*`shardkeep.restore`") as caught:
        assert faults.in_threads(2, resume) == [None, None]
    assert len(caught) == 2


def test_logs_data_drafts_and_our_own_files_raise_no_alarm(tmp_path):
    shardkeep.save(state_of(1), tmp_path / "best")
    for file in (
        *("train.log", "logs/events.out.tfevents.1", "step-100/sample.png", "data/train.pt"),
        *(".model.pt.0123abcd.tmp", "checkpoints/notes.txt", "wandb/run-1/files/config.yaml"),
        f"step-00000001-1-{'0' * 22}-0/manifest.msgpack",
    ):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    play(tmp_path)


def test_a_resume_of_some_entries_does_not_clear_the_mark_of_damage(tmp_path):
    state = {"model": 1, "optimizer": np.zeros(1 << 20)}
    with shardkeep.Checkpointer(tmp_path) as job:
        job.save(1, state).result()
        harm(tmp_path, 1, at=6 << 20)
        assert isinstance(faults.outcome(job.resume, state), CorruptCheckpointError)
        with pytest.warns(CheckpointWarning, match="has been found damaged"):
            job.resume({"model": 0})
        job.save(2, state)
    assert marks(tmp_path) == [(1, "damaged"), (2,)]


def test_checkpoints_that_link_a_damaged_file_do_not_count_towards_retention(tmp_path, monkeypatch):
    state, policy = {"frozen": np.arange(50000.0)}, {"keep_last": 2, "keep_best": BEST}
    job = shardkeep.Checkpointer(tmp_path, reuse_unchanged=True, **policy)
    monkeypatch.setattr(read_back, "check_sample", lambda *_: None)  # As if its sample missed it.
    with pytest.warns(CheckpointWarning, match="is damaged in"), job:
        for step in range(1, 25):
            job.save(step, state, metrics={"loss": 0 if step == 5 else step}).result()
            if step == 4:
                harm(tmp_path, 4, at=5000)
    (damaged, best, *_) = marks(tmp_path)
    assert damaged == (5, "damaged") and best[1] == "best"
    assert shardkeep.verify(tmp_path, step=best[0])
