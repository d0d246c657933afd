"""Rival jobs and a reader take turns at one store, request by request, in a random order.

A seed fixes the odds, but not the order: a job makes requests from several threads, which draw
from the one generator as the system happens to run them. So no test expects a count from a fixed
number of seeds. It plays on until it has seen each of its cases often enough.
"""

import collections
import contextlib
import errno
import random
import re
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

import shardkeep
from shardkeep.coordinator import commit
from shardkeep.offline import removal
from shardkeep.shard_io.catalog import leases
from tests.support import faults
from tests.support.faults import Objects, blank, order_of, state_of, which
from tests.support.same import assert_same

FEWEST_SEEDS, MOST_SEEDS = 60, 600
_RECORD = re.compile(r"root/.*/commit\.msgpack")
pytestmark = [
    pytest.mark.slow,
    faults.stops_before_a_commit,
    faults.goes_back_again,
    pytest.mark.filterwarnings("ignore:.*another run", "ignore:Could not (delete|tidy)"),
]


class World:
    """One actor holds the turn, and may pass it on before any request."""

    def __init__(self, seed, jobs, stale, rolls_back):
        self.chance = random.Random(seed)
        self.objects = {}
        self.acknowledged = []
        self.violations = []
        self.found_incomplete = []
        self.seen = collections.Counter()
        self._stale = stale
        self._rolls_back = rolls_back
        self._switch = self.chance.choice([0.03, 0.1, 0.3])
        self._actors = list(range(jobs + 1))
        self._dies_after = {
            a: self.chance.choice([1e9, 1e9, self.chance.randrange(60)]) for a in self._actors[1:]
        }
        self._turn = 1
        self._changed = threading.Condition()
        self._written = set()
        self._listings = {}

    def client(self, actor):
        def through(verb, path, act):
            with self._changed:
                # The commit record is where the protocol is most delicate.
                switch = 0.5 if verb == "put" and "commit" in path else self._switch
                if self._turn == actor and self.chance.random() < switch:
                    self._pass_turn()
                self._changed.wait_for(lambda: self._turn == actor)
                if actor:
                    self._dies_after[actor] -= 1
                    if self._dies_after[actor] < 0:
                        faults.refuse(errno.EACCES)
                if verb == "list":
                    fresh = self.chance.random() >= self._stale
                    if fresh or (actor, path) not in self._listings:
                        self._listings[actor, path] = act()
                    return self._listings[actor, path]
                result = act()
                self._written.update(k for k in self.objects if k.endswith((".shard", ".msgpack")))
                self._check()
                return result

        return Objects(self.objects, through)

    def _pass_turn(self):
        self._turn = self.chance.choice(self._actors or [None])
        self._changed.notify_all()

    def _check(self):
        """The highest commit is whole, and no acknowledged one is higher."""
        folders = [key.rpartition("/")[0] for key in self.objects if _RECORD.fullmatch(key)]
        top = max(folders, key=order_of, default=None)
        if self.acknowledged and (not top or order_of(top) < max(self.acknowledged)):
            self.violations.append(f"an acknowledged commit is gone: {top}")
        if top and any(k.startswith(f"{top}/") for k in self._written - set(self.objects)):
            self.violations.append(f"{top} lacks a file")

    def run(self, actor):
        try:
            self._job(actor) if actor else self._reader()
        finally:
            with self._changed:
                self._changed.wait_for(lambda: self._turn == actor)
                self._actors.remove(actor)
                self._pass_turn()

    def _job(self, actor):
        state, keep = blank(), 2 if self._rolls_back else 1
        try:
            with shardkeep.Checkpointer(
                "root", keep_last=keep, filesystem=self.client(actor)
            ) as job:
                floor = max(self.acknowledged, default=None)
                if actor < 3:  # The third forgets to resume.
                    self._judge(job.resume(state), state, floor)
                for step in range(1, 5):
                    checkpoint = job.save(step, state_of(step, actor)).result()
                    self.acknowledged.append(order_of(checkpoint.path))
                    if self._rolls_back and step == 1 + actor:
                        self._go_back(job, state, step - 1)
        except shardkeep.SupersededError:
            self.seen["superseded"] += 1
        except shardkeep.CheckpointError as error:
            self.seen["hidden"] += "no resume would find it" in str(error)
            if self._dies_after[actor] >= 0 and not self._stale:
                raise

    def _go_back(self, job, state, step):
        with contextlib.suppress(shardkeep.CheckpointNotFoundError):  # A rival has deleted it.
            assert job.resume(state, step=step).step == which(state)[1] == step
            self.seen["rolled back"] += 1

    def _reader(self):
        client = self.client(0)
        while len(self._actors) > 1:
            floor, state = max(self.acknowledged, default=None), blank()
            with contextlib.suppress(*[shardkeep.CheckpointError] * bool(self._stale)):
                with shardkeep.Checkpointer("root", filesystem=client) as reader:
                    self._judge(reader.resume(state), state, floor)
                if floor:
                    which(shardkeep.load("root", filesystem=client))

    def _judge(self, checkpoint, state, floor):
        if checkpoint:
            self.seen["read"] += 1
            assert which(state)[1] == checkpoint.step
        if floor and not self._stale:
            assert checkpoint and order_of(checkpoint.path) >= floor


class Busy(World):
    """The reader pins, follows and copies. What it has been promised must stay whole."""

    def __init__(self, *args):
        super().__init__(*args)
        self._promised = set()

    def _check(self):
        super()._check()
        for path in self._promised.copy():
            files = {k for k in self._written if k.startswith(f"{path}/")}
            if files - set(self.objects):
                self.violations.append(f"{path} was deleted in spite of a pin or a hold")

    def _reader(self):
        store = self.client(0)
        while len(self._actors) > 1:
            act = self.chance.choice([self._pin, self._follow, self._copy])
            try:
                act(store)
            except shardkeep.CheckpointNotFoundError as error:
                self.seen["too late"] += "too late" in str(error)
            except leases.UndecidedError:
                self.seen["too late"] += 1
            except shardkeep.SupersededError:  # A job has replaced the copy's.
                self.seen["superseded"] += 1

    def _use(self, checkpoint, store):
        self._promised.add(checkpoint.path)
        assert which(shardkeep.load(checkpoint, filesystem=store))[1] == checkpoint.step
        self._promised.remove(checkpoint.path)

    def _pin(self, store):
        listed = shardkeep.checkpoints("root", filesystem=store)
        try:
            pinned = shardkeep.pin(listed[0] if listed else "root", filesystem=store)
        except shardkeep.CorruptCheckpointError:
            # A replaced job's record may land after its successor has removed the shards.
            assert listed
            self.found_incomplete.append(order_of(listed[0].path))
            return
        self._use(pinned, store)
        self.seen["pinned"] += 1
        shardkeep.unpin(pinned, filesystem=store)

    def _follow(self, store):
        order = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for checkpoint in shardkeep.follow("root", timeout=0, filesystem=store):
                order.append(order_of(checkpoint.path))
                if not any(f"delete {checkpoint.path}" in str(it.message) for it in caught):
                    self._use(checkpoint, store)
                    self.seen["held"] += 1
        assert len(set(order)) == len(order)

    def _copy(self, store):
        root = self.chance.choice(["root", "backup", "backup"])
        copied = shardkeep.copy("root", root, filesystem=store)
        if root == "root":
            self.acknowledged.append(order_of(copied.path))
        else:
            assert which(shardkeep.load(root, filesystem=store))[1] == copied.step
        self.seen["copied"] += 1


class Tidy(World):
    """One job with `keep_only`, beside users who thin, remove and pin, and never with `force`."""

    SIZE = 20_000

    def __init__(self, *args):
        super().__init__(*args)
        self._dies_after = dict.fromkeys(self._dies_after, 1e9)
        self._pinned = {}

    def _check(self):
        """Every record has its files, one is resumable, and a pinned one does not change."""
        found = {k.rpartition("/")[0]: v for k, v in self.objects.items() if _RECORD.fullmatch(k)}
        commits = {path: msgpack.unpackb(data[:-9]) for path, data in found.items()}
        for path, record in commits.items():
            sizes, _, _, *more = record["shards"][0]
            for part, size in zip(more[0] if more else range(len(sizes)), sizes, strict=True):
                if len(self.objects.get(f"{path}/rank-00000-{part}.shard", b"")) != size:
                    self.violations.append(f"{path} lacks a file")
        if self.seen["saved"] and all("thinned" in it for it in commits.values()):
            self.violations.append("no checkpoint is left to resume")
        if any(found.get(path) != record for path, record in self._pinned.items()):
            self.violations.append("a pinned checkpoint has changed")

    def _job(self, actor):
        if actor > 1:
            return self._until_the_job_ends(actor, self._tidy)
        rules = {"keep_last": 1, "keep_every": 2, "keep_only": ["more", "stamp"]}
        with shardkeep.Checkpointer("root", **rules, filesystem=self.client(actor)) as job:
            for step in range(1, 7):
                try:
                    job.save(step, state_of(step, size=self.SIZE))
                    job.wait()
                    self.seen["saved"] += 1
                except shardkeep.StorageError as error:  # It was removed before it was read back.
                    assert "no resume would find it" in str(error)

    def _reader(self):
        self._until_the_job_ends(0, self._pin_or_read)

    def _until_the_job_ends(self, actor, act):
        store = self.client(actor)
        while 1 in self._actors:
            try:
                if listed := shardkeep.checkpoints("root", filesystem=store):
                    act(self.chance.choice(listed), store)
            except shardkeep.CheckpointError as error:
                assert not isinstance(error, shardkeep.CorruptCheckpointError)
                self.seen["refused"] += "last checkpoint" in str(error)

    def _tidy(self, checkpoint, store):
        if only := self.chance.choice([None, "weights", "more", ["more", "stamp"]]):
            shardkeep.thin(checkpoint, only=only, filesystem=store)
        else:
            shardkeep.remove(checkpoint, filesystem=store)
        self.seen["thinned" if only else "removed"] += 1

    def _pin_or_read(self, checkpoint, store):
        if self.chance.random() < 0.5:
            shardkeep.pin(checkpoint, filesystem=store)
            self._pinned[checkpoint.path] = self.objects[f"{checkpoint.path}/commit.msgpack"]
        left = shardkeep.load(checkpoint, filesystem=store)
        assert_same(left, {key: state_of(checkpoint.step, size=self.SIZE)[key] for key in left})
        if self._pinned.pop(checkpoint.path, None):
            shardkeep.unpin(checkpoint, filesystem=store)
            self.seen["pinned"] += 1


def play_one(world, jobs):
    with ThreadPoolExecutor(jobs + 1) as pool:
        for actor in [pool.submit(world.run, a) for a in range(jobs + 1)]:
            actor.result()
    assert not world.violations
    assert not set(world.found_incomplete) & set(world.acknowledged)
    if world.acknowledged:
        state = blank()
        newest = shardkeep.restore("root", state, filesystem=Objects(world.objects))
        assert which(state)[1] == newest.step
        assert order_of(newest.path) >= max(world.acknowledged)


def play(jobs, wanted, *, stale=0, rolls_back=False, kind=World, fewest_seeds=FEWEST_SEEDS):
    """Play seed after seed, until each case has been seen as many times as is `wanted`."""
    seen = collections.Counter()
    for seed in range(MOST_SEEDS):
        world = kind(seed, jobs, stale, rolls_back)
        try:
            play_one(world, jobs)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
        seen += world.seen
        if seed + 1 >= fewest_seeds and seen >= collections.Counter(wanted):
            return
    pytest.fail(f"The trial no longer reaches its cases: it saw {dict(seen)}, and wants {wanted}.")


@pytest.mark.parametrize("jobs", [2, 3])
def test_every_reader_gets_the_newest_acknowledged_commit_or_a_newer_one(jobs):
    play(jobs, {"superseded": 20, "read": 100})


@pytest.mark.parametrize("jobs", [2, 3])
def test_jobs_that_roll_back_lose_no_commit_and_mislead_no_reader(jobs):
    play(jobs, {"superseded": 20, "rolled back": 40}, rolls_back=True)


@pytest.mark.filterwarnings("ignore:Fell back")
@pytest.mark.parametrize("jobs", [2, 3])
def test_stale_listings_lose_no_commit_and_mix_no_state(jobs, monkeypatch):
    # A job ends if no listing shows its first commit. Four looks, with no sleep between them, leave
    # most jobs alive to meet a rival, where one look would end three in five.
    monkeypatch.setattr(commit, "_polls", lambda folder: range(4))
    play(jobs, {"superseded": 20, "read": 100, "hidden": 5}, stale=0.6)


@pytest.mark.filterwarnings("ignore:Fell back")
@pytest.mark.parametrize("jobs", [1, 2])
def test_what_is_pinned_or_held_is_never_deleted_and_a_copy_is_whole(jobs, monkeypatch):
    monkeypatch.setattr(leases, "DECIDED_WITHIN", 0.1)
    play(jobs, {"pinned": 20, "held": 20, "copied": 20, "too late": 3}, kind=Busy)


@pytest.mark.filterwarnings("ignore:.*was thinned just now", "ignore:Could not thin")
def test_thinning_and_removal_leave_every_record_its_files_and_the_run_resumable(monkeypatch):
    monkeypatch.setattr(leases, "DECIDED_WITHIN", 1e9)  # Nobody is killed, so every wait ends.
    for module in (leases, removal):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(sleep=lambda _: None))
    wanted = {"thinned": 20, "removed": 20, "pinned": 20, "refused": 20}
    play(3, wanted, kind=Tidy, fewest_seeds=25)
