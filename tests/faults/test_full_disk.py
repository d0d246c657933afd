"""A disk with room for one checkpoint more than is kept, and jobs that are killed on it."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import shardkeep
from tests.support import faults, sweeps
from tests.support.faults import Objects, attempts_in, restored, run_job, state_of, steps_in


def used(root):
    return sum(path.stat().st_size for path in Path(root).rglob("*") if path.is_file())


def quota(root, room):
    lock = threading.Lock()

    def through(name, path, act):
        with lock:
            if name == "pwrite":
                descriptor, data, offset = act.args
                growth = max(0, offset + len(data) - os.fstat(descriptor).st_size)
                if used(root) + growth > room:
                    faults.refuse(errno.ENOSPC)
            return faults.without_syncing(name, path, act)

    return faults.system_calls(through)


def kills(root, work):
    """Copies of `root`, as a kill before each change that `work` makes would leave it."""
    copies, lock = [], threading.Lock()

    def through(name, path, act):
        with lock:
            if name in ("pwrite", "replace", "unlink", "rmdir"):
                copies.append(shutil.copytree(root, f"{root}-{len(copies)}"))
            return faults.without_syncing(name, path, act)

    with faults.system_calls(through):
        work()
    return copies


@pytest.mark.parametrize("keep", [1, sweeps.slow(2), "fixed"])
def test_after_a_kill_at_any_instant_the_next_save_has_room(tmp_path, keep):
    def save(root, step):
        if keep == "fixed":
            shardkeep.save(state_of(step), root, step=step)
        else:
            run_job(root, [step], keep_last=keep)

    root = tmp_path / "run"
    save(root, 1), save(root, 2)
    count = len(steps_in(root))
    room = used(root) / count * (count + 1) + 3000  # With a little for claims.
    for left in kills(root, lambda: save(root, 3)):
        with quota(left, room):
            save(left, 4)
        assert restored(left) == (1, 4) and len(attempts_in(left)) == count


def test_room_is_made_even_where_the_claim_does_not_fit(tmp_path):
    faults.leave_uncommitted(run_job(tmp_path, [1, 2])[1])
    next(tmp_path.glob("step-00000002*/*.shard")).write_bytes(bytes(30_000))
    with quota(tmp_path, used(tmp_path)):
        run_job(tmp_path, [3])
    assert steps_in(tmp_path) == [1, 3] and all(
        f.stat().st_size for f in tmp_path.glob("writers/*")
    )


@pytest.mark.parametrize("held_at", ["open", "fsync", "replace"])
@pytest.mark.parametrize("lands", ["before its draft is removed", "afterwards"])
def test_a_zombie_about_to_commit_leaves_a_whole_checkpoint_or_none(tmp_path, held_at, lands):
    gate = faults.Gate(
        lambda name, path: name == held_at and "step-00000002" in path and ".commit" in path
    )

    def through(name, path, act):
        if (
            name == "unlink"
            and ".commit" in path
            and "before" in lands
            and not gate.opened.is_set()
        ):
            gate.opened.set()
            future.exception()
        if faults.shard_sync(name, path) and "step-00000003" in path:
            faults.refuse()  # The successor never commits.
        if name == "unlink" and "step-00000002" in path and gate.opened.is_set():
            assert not Path(path).with_name("commit.msgpack").exists()
        return gate(name, path, act)

    with faults.system_calls(through), shardkeep.Checkpointer(tmp_path) as zombie:
        zombie.save(1, state_of(1))
        future = zombie.save(2, state_of(2))
        gate.reached.wait()
        with pytest.raises(shardkeep.StorageError):
            run_job(tmp_path, [3], job=2)
        gate.opened.set()
        with pytest.raises(shardkeep.SupersededError):
            zombie.wait()
    landed = "before" in lands and held_at != "open"
    assert restored(tmp_path) == (1, 1 + landed) and steps_in(tmp_path) == [1, 2][: 1 + landed]


def test_a_zombies_draft_goes_before_its_shards(tmp_path):
    def note(name, path, act):
        if name == "unlink":
            removed.append(os.path.basename(path))
        if name == "open" and path.endswith("commit.msgpack") and "step-00000002" in path:
            removed.append("look")
        return act()

    folder, removed = Path(run_job(tmp_path, [1, 2])[1].path), []
    faults.leave_uncommitted(folder)
    with faults.system_calls(note):
        run_job(tmp_path, [3])
    assert removed[-4:-1] == [".commit.msgpack.0123abcd.tmp", "look", "manifest.msgpack"]


@pytest.mark.parametrize("why", ["other rules", "rollback", "superseded", "abandoned"])
@faults.goes_back_again
def test_a_save_that_fails_deletes_no_commit_that_was_not_overdue(tmp_path, why):
    run_job(tmp_path, [1, 2, 3])
    if why != "other rules":
        with shardkeep.Checkpointer(tmp_path, keep_last=1) as job:
            job.resume(faults.blank(), step=1 if why == "abandoned" else 3)
            busy = faults.failing(lambda name, _: name == "unlink" and why != "abandoned")
            with faults.system_calls(busy):
                job.save(4, state_of(4))
                job.wait()
    before, error = steps_in(tmp_path), errno.EIO if why == "abandoned" else errno.ENOSPC
    with shardkeep.Checkpointer(tmp_path, keep_last=1) as job:
        job.resume(faults.blank(), step=3 if why == "rollback" else None)
        if why == "superseded":
            (tmp_path / f"writers/7-{'0' * 22}").touch()
        with faults.system_calls(faults.failing(faults.shard_sync, error)):
            job.save(5, state_of(5))
            assert faults.outcome(job.wait)
    assert steps_in(tmp_path) == before and len(before) > 2


def test_an_overdue_commit_stays_if_the_next_job_keeps_more(tmp_path):
    with faults.system_calls(faults.failing(lambda name, _: name == "unlink")):
        run_job(tmp_path, [1, 2], keep_last=1)
    run_job(tmp_path, [3], keep_last=3)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_making_room_leaves_the_draft_that_a_link_leads_to(tmp_path):
    root, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    folder = Path(run_job(root, [1, 2])[1].path)
    faults.leave_uncommitted(folder)
    folder.symlink_to(folder.rename(elsewhere))
    before = sorted(elsewhere.iterdir())
    run_job(root, [3])
    assert sorted(elsewhere.iterdir()) == before


def test_a_commit_that_was_never_acknowledged_makes_none_overdue(tmp_path):
    def unsure(name, path, act):
        result = act()
        return faults.refuse() if faults.commit_rename(name, path) else result

    run_job(tmp_path, [1], keep_last=1)
    with shardkeep.Checkpointer(tmp_path, keep_last=1) as job:
        job.resume(faults.blank())
        with faults.system_calls(unsure), pytest.raises(shardkeep.OutcomeUnknownError):
            job.save(2, state_of(2))
            job.wait()
        with faults.system_calls(faults.failing(faults.shard_sync)):
            job.save(3, state_of(3))
            assert faults.outcome(job.wait)
    assert steps_in(tmp_path) == [1, 2]


def test_the_newest_record_is_synced_before_an_overdue_commit_goes(tmp_path):
    def note(name, path, act):
        calls.append((name, path))
        return act()

    with faults.system_calls(faults.failing(lambda name, _: name == "unlink")):
        older, newest = run_job(tmp_path, [1, 2], keep_last=1)
    calls = []
    with faults.system_calls(note):
        run_job(tmp_path, [3], keep_last=1)
    assert calls.index(("fsync", newest.path)) < calls.index(
        ("unlink", f"{older.path}/commit.msgpack")
    )


def test_other_storage_gets_the_room_back_once_it_has_run_out():
    def through(verb, path, act):
        if verb == "put" and len({key.split("/")[1] for key in [*objects, path]}) > 3:
            faults.refuse(errno.ENOSPC)
        return act()

    objects = {}
    full = Objects(objects, through)
    run_job("root", [1, 2], filesystem=full)
    for name in ("commit", ".shard"):
        del objects[max(key for key in objects if name in key)]
    with pytest.raises(shardkeep.StorageError, match="ENOSPC"):
        run_job("root", [3], filesystem=full)
    assert run_job("root", [3], filesystem=full)


ON_A_SMALL_DISK = """
import contextlib, os, signal, sys
from pathlib import Path
from tests.support import faults, sweeps
import shardkeep.checkpointer

def die(name, path, act):
    if faults.commit_rename(name, path):
        with open(next(Path(path).parent.glob("*.shard")), "ab") as shard:
            shard.write(bytes(8192))  # The next job's claim and its log each take a block too.
        with contextlib.suppress(OSError), open(root / "log", "wb", buffering=0) as log:
            while log.write(bytes(4096)):
                pass
        os.kill(os.getpid(), signal.SIGKILL)
    return act()

root = Path(sys.argv[1])
faults.run_job(root, [1, 2], keep_last=2)
if not os.fork():
    with faults.system_calls(die):
        faults.run_job(root, [3], keep_last=2)
assert os.wait()[1] == signal.SIGKILL and os.statvfs(root).f_bavail == 0
faults.run_job(root, [4, 5], keep_last=2)
print(faults.steps_in(root))
"""


@pytest.mark.slow
def test_a_job_goes_on_after_a_kill_on_a_file_system_with_no_block_free(tmp_path):
    mount = f"mount -t tmpfs -o size=1m tmpfs {tmp_path}"
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, mount]).returncode:
        pytest.skip("A small file system cannot be mounted here.")
    command = [*private, f'{mount} && exec "$@"', "-", sys.executable, "-c", ON_A_SMALL_DISK]
    done = subprocess.run(
        [*command, tmp_path], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.stdout == "[4, 5]\n", done.stderr
