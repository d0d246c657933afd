"""A kill, an error or a power cut before and after every storage operation of real jobs.

A killed job does nothing more, so the storage as it stands between two operations is all that a
kill there leaves. One run yields every such image, and each is then handed to a reader and a job.
"""

import errno
import itertools
import os
import random
import shutil
import stat
import threading
from pathlib import Path

import pytest

import shardkeep
from shardkeep.shard_io.catalog import leases, lost_records
from shardkeep.shard_io.storage.paths import locate
from tests.support import faults, sweeps
from tests.support.faults import Objects, blank, restored, run_job, state_of, steps_in
from tests.support.same import assert_same


class History:
    """Two jobs in turn, with retention. `acknowledged` is the newest step a caller has heard of."""

    def __init__(self, root, ranks=1, fixed=False, **options):
        self.acknowledged = 0
        self.failures = []
        self._root, self._ranks, self._fixed, self._options = root, ranks, fixed, options

    def run(self):
        for steps in ([1, 2], [3, 4]):
            faults.in_threads(self._ranks, lambda _, group, steps=steps: self._job(steps, group))

    def _job(self, steps, group):
        options = {"process_group": group, **self._options}
        if self._fixed:
            for step in steps:
                self._note(
                    faults.outcome(shardkeep.save, state_of(step), self._root, step=step, **options)
                )
            return
        with shardkeep.Checkpointer(self._root, keep_last=1, **options) as checkpointer:
            checkpointer.resume(blank())
            for step in steps:
                future = faults.outcome(checkpointer.save, step, state_of(step))
                self._note(
                    future if isinstance(future, Exception) else faults.outcome(future.result)
                )
                faults.outcome(checkpointer.wait)

    def _note(self, result):
        if isinstance(result, Exception):
            self.failures.append(result)
        else:
            self.acknowledged = max(self.acknowledged, result.step)


class Rollbacks(History):
    """Step 2 is abandoned within a job, and step 4 by the next job."""

    def run(self):
        with shardkeep.Checkpointer(self._root, keep_last=2, **self._options) as checkpointer:
            self._play(checkpointer, [1, 2, -1, 3, 4])
        with shardkeep.Checkpointer(self._root, keep_last=2, **self._options) as checkpointer:
            self._play(checkpointer, [-3, 5, 6])

    def _play(self, checkpointer, moves):
        for step in moves:
            if step < 0:
                checkpointer.resume(blank(), step=-step)
            else:
                self._note(checkpointer.save(step, state_of(step)).result())


def check(root, acknowledged, fixed=False, keep=1, **options):
    """The newest acknowledged step or a newer one restores, and the next job clears the rest."""
    if acknowledged or steps_in(root, **options):
        assert restored(root, **options)[1] >= acknowledged
    if fixed:
        shardkeep.save(state_of(9, 2), root, step=9, **options)
    else:
        run_job(root, range(9 - keep, 10), 2, keep_last=keep, **options)
    assert restored(root, **options) == (2, 9)
    assert steps_in(root, **options) == list(range(10 - keep, 10))


def some(images, every):
    """Every so many of the images, and always the last."""
    return list(images.items())[::-every]


@sweeps.sampled(5)
@pytest.mark.parametrize(("ranks", "fixed"), [(1, False), (2, False), (2, True)])
@faults.stops_before_a_commit
def test_a_kill_between_any_two_requests_to_an_object_store_loses_nothing(
    ranks, fixed, every, monkeypatch
):
    objects, images, lock = {}, {}, threading.Lock()

    def through(verb, path, act):
        with lock:
            images[frozenset(objects.items())] = history.acknowledged
            return act()

    history = History("root", ranks, fixed, filesystem=Objects(objects, through))
    history.run()
    assert history.acknowledged == 4 and len(images) > 25
    monkeypatch.setattr(lost_records, "GRACE_SECONDS", 0)
    for image, acknowledged in some(images, every):
        left = dict(image)
        check("root", acknowledged, fixed, filesystem=Objects(left))
        assert len({key.split("/")[1] for key in left} - {"writers"}) == 1


@sweeps.sampled(5)
@faults.stops_before_a_commit
def test_a_kill_around_a_rollback_leaves_the_newest_commit_its_parent_to_fall_back_to(every):
    objects, images, lock = {}, {}, threading.Lock()

    def through(verb, path, act):
        with lock:
            images[frozenset(objects.items())] = history.acknowledged
            return act()

    history = Rollbacks("root", filesystem=Objects(objects, through))
    history.run()
    assert history.acknowledged == 6 and len(images) > 25
    for image, acknowledged in some(images, every):
        store = Objects(dict(image))
        newest = max(steps_in("root", filesystem=store), default=0)
        if parent := {2: 1, 3: 1, 4: 3, 5: 3, 6: 5}.get(newest):
            record = max(key for key in store.objects if "commit" in key)
            with pytest.warns(shardkeep.CheckpointWarning, match="Fell back"):
                found = restored("root", filesystem=Objects(store.objects | {record: b""}))
            assert found == (1, parent)
        check("root", acknowledged, keep=2, filesystem=store)


@sweeps.sampled(5)
@faults.stops_before_a_commit
def test_a_kill_at_any_request_of_a_pin_a_follower_or_a_copy_breaks_no_promise(every):
    def through(verb, path, act):
        with lock:
            images[frozenset(objects.items())] = frozenset(promised)
            return act()

    objects, images, promised, lock = {}, {}, set(), threading.Lock()
    store = Objects(objects, through)
    with shardkeep.Checkpointer("root", keep_last=1, filesystem=store) as job:
        promised.add(shardkeep.pin(job.save(1, state_of(1)).result(), filesystem=store))
        job.save(2, state_of(2)).result()
        checkpoints = shardkeep.follow("root", filesystem=store)
        promised.add(held := [next(checkpoints), next(checkpoints)][1])
        job.save(3, state_of(3))
        job.wait()
        promised.add(shardkeep.copy(held, "backup", filesystem=store))
        promised.remove(held)
        checkpoints.close()
        job.save(4, state_of(4))
    shardkeep.copy("root", "root", step=1, filesystem=store)
    assert steps_in("root", filesystem=store) == [1, 4, 1] and len(images) > 25
    for image, kept in some(images, every):
        left = Objects(dict(image))
        for root in ("root", "backup"):  # What looks like a checkpoint is one.
            for checkpoint in shardkeep.checkpoints(root, filesystem=left):
                assert restored(checkpoint, filesystem=left) == (1, checkpoint.step)
        run_job("root", [8, 9], 2, keep_last=1, filesystem=left)
        assert all(restored(it, filesystem=left) == (1, it.step) for it in kept)


class Disk:
    """Follows a real directory, and knows which of its names and bytes have been fsynced."""

    def __init__(self, top):
        self._top = top
        self._held = {}  # Open, so that no inode number comes to mean another file.
        self._synced = {}
        self._now = {}
        self._root = self._scan(top)

    def _scan(self, path):
        status = os.stat(path)
        if status.st_ino not in self._held:
            self._held[status.st_ino] = os.open(path, os.O_RDONLY)
        self._now[status.st_ino] = (
            {name: self._scan(path / name) for name in os.listdir(path)}
            if stat.S_ISDIR(status.st_mode)
            else path.read_bytes()
        )
        return status.st_ino

    def follow(self, name, act):
        result = act() if name != "fsync" else None
        self._scan(self._top)
        if name == "fsync":
            inode = os.fstat(act.args[0]).st_ino
            self._synced[inode] = self._now.get(inode)
        return result

    def image(self, survives, inode=None, path=""):
        """The files after a cut, where `survives()` says so of each change that was not synced."""
        inode = inode or self._root
        now = self._now[inode]
        synced = self._synced.get(inode, type(now)())
        if isinstance(now, bytes):
            return frozenset([(path, now if survives() else synced)])
        files = set()
        for name in sorted({*now, *synced}):
            if child := (now if survives() else synced).get(name):
                files |= self.image(survives, child, f"{path}/{name}")
        return frozenset(files)

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)


def write_image(image, scratch):
    for path, data in image:
        file = Path(f"{scratch}{path}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)


def check_images(images, scratch, keep, every):
    for image, acknowledged in some(images, every):
        write_image(image, scratch)
        with faults.system_calls(faults.without_syncing):
            check(scratch / "runs/a", acknowledged, keep=keep)
        assert len(faults.attempts_in(scratch / "runs/a")) == keep
        shutil.rmtree(scratch)


@pytest.mark.skipif(os.name != "posix", reason="follows inodes")
@pytest.mark.parametrize(
    "cut",
    [
        "kill",
        "power cut",
        pytest.param("partial power cut", marks=faults.stops_before_a_commit),
        "after a killed job",
    ],
)
@pytest.mark.parametrize(
    ("rolls_back", "every"), [(False, 5), sweeps.slow(False, 1), sweeps.slow(True, 1)]
)
def test_a_cut_between_any_two_system_calls_loses_nothing(
    tmp_path, cut, rolls_back, every, monkeypatch
):
    if cut == "partial power cut":  # It may keep half of a rename, and so lose a record.
        monkeypatch.setattr(lost_records, "GRACE_SECONDS", 0)
    top = tmp_path / "disk"
    top.mkdir()
    disk, images, lock, chance = Disk(top), {}, threading.Lock(), random.Random(0)
    if cut == "after a killed job":  # Which made the folders, and never synced them.
        (top / "runs/a/writers").mkdir(parents=True)
    survives = {"kill": lambda: True, "partial power cut": lambda: chance.random() < 0.7}

    def take_image():
        images[disk.image(survives.get(cut, lambda: False))] = history.acknowledged

    def through(name, path, act):
        with lock:
            take_image()
            return disk.follow(name, act)

    history = Rollbacks(top / "runs/a") if rolls_back else History(top / "runs/a", ranks=2)
    with faults.system_calls(through):
        history.run()
    take_image()
    disk.close()
    check_images(images, tmp_path / "image", keep=2 if rolls_back else 1, every=every)
    assert history.acknowledged == (6 if rolls_back else 4) and len(images) > 15


class Tidying:
    """Retention thins step 2, and a user thins it further, thins step 3 and removes step 4."""

    SIZE = 40_000
    RULES = (("keep_last", 3), ("keep_every", 2), ("keep_only", ("more", "stamp")))
    LEFT = ((2, ("stamp",)), (3, ("more",)))

    def __init__(self, root, **options):
        self._root, self._options, self.done = root, options, frozenset()
        self._job = shardkeep.Checkpointer(root, **dict(self.RULES), **options)
        for step in (2, 3, 4):
            self._job.save(step, state_of(step, size=self.SIZE))
        self._job.wait()

    def run(self):
        with self._job:
            self._job.save(5, state_of(5, size=self.SIZE))
        for step, only in self.LEFT:
            shardkeep.thin(self._root, step=step, only=only, **self._options)
            self.done |= {step}
        shardkeep.remove(self._root, step=4, **self._options)
        self.done |= {4}

    @classmethod
    def check(cls, root, done, **options):
        """Each is whole, thinned or absent. The same calls finish, and leave no unused byte."""
        found = {it.step: it for it in shardkeep.checkpoints(root, **options)}
        assert {2, 3} <= found.keys() and 4 not in done & found.keys()
        for step, checkpoint in found.items():
            left = shardkeep.load(shardkeep.verify(checkpoint, **options), **options)
            assert ("thinned" in checkpoint.marks) == (len(left) < 3)
            assert step not in done or tuple(left) == dict(cls.LEFT)[step]
            assert_same(left, {key: state_of(step, size=cls.SIZE)[key] for key in left})
        assert restored(root, cls.SIZE, **options) == (1, max(found))
        for step, only in cls.LEFT:
            thinned = shardkeep.thin(root, step=step, only=only, **options)
            files = locate(thinned, filesystem=options.get("filesystem")).list().items()
            data = (it.size for name, it in files if "rank" in name or "manifest" in name)
            assert sum(data) == thinned.nbytes < 3 * cls.SIZE


@sweeps.sampled(5)
@faults.stops_before_a_commit
def test_a_kill_at_any_request_leaves_a_checkpoint_whole_thinned_or_absent(every, monkeypatch):
    def through(verb, path, act):
        with lock:
            if tidying:
                images[frozenset(objects.items())] = tidying.done
            return act()

    objects, images, lock, tidying = {}, {}, threading.Lock(), None
    tidying = Tidying("root", filesystem=Objects(objects, through))
    tidying.run()
    assert len(images) > 20
    monkeypatch.setattr(leases, "DECIDED_WITHIN", 0)
    for image, done in some(images, every):
        Tidying.check("root", done, filesystem=Objects(dict(image)))


@pytest.mark.skipif(os.name != "posix", reason="follows inodes")
@sweeps.sampled(5)
@pytest.mark.parametrize("survival", [1, 0.7, 0], ids=["kill", "partial power cut", "power cut"])
@faults.stops_before_a_commit
def test_so_does_a_cut_between_any_two_system_calls(tmp_path, survival, every, monkeypatch):
    def through(name, path, act):
        with lock:
            if tidying:
                images[disk.image(lambda: chance.random() < survival)] = tidying.done
            return disk.follow(name, act)

    (top := tmp_path / "disk").mkdir()
    disk, images, lock, chance, tidying = Disk(top), {}, threading.Lock(), random.Random(0), None
    with faults.system_calls(through):
        tidying = Tidying(top / "root")
        tidying.run()
    disk.close()
    assert len(images) > 10
    monkeypatch.setattr(leases, "DECIDED_WITHIN", 0)
    for image, done in some(images, every):
        write_image(image, tmp_path / "image")
        with faults.system_calls(faults.without_syncing):
            Tidying.check(tmp_path / "image/root", done)
        shutil.rmtree(tmp_path / "image")


@pytest.mark.filterwarnings("ignore:Could not (delete|tidy)")
@pytest.mark.parametrize(
    ("takes_effect", "every"), [(False, 13), (True, 5), sweeps.slow(False, 1), sweeps.slow(True, 1)]
)
@faults.stops_before_a_commit
def test_any_one_request_may_fail_before_or_after_it_takes_effect(takes_effect, every):
    kinds = set()
    for target in itertools.count():
        objects, counter, requests = {}, itertools.count(), itertools.count()

        def through(verb, path, act, counter=counter, requests=requests, target=target):
            if takes_effect and verb not in ("put", "delete"):
                return act()
            commits = verb == "put" and "commit" in path  # A sample has all of these.
            if (next(requests) % every and not commits) or next(counter) != target:
                return act()
            if takes_effect:
                act()
            return faults.refuse(errno.EACCES)

        history = History("root", filesystem=Objects(objects, through))
        if error := faults.outcome(history.run):  # In opening or resuming.
            history.failures.append(error)
        if next(counter) <= target:
            break
        assert len(history.failures) <= 1
        kinds.update(type(failure) for failure in history.failures)
        check("root", history.acknowledged, filesystem=Objects(objects))
    assert kinds == {shardkeep.StorageError, shardkeep.OutcomeUnknownError}
