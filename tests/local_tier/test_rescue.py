"""A fast commit that an earlier job has left is flushed, and that harms no other job or step."""

import errno
import fcntl
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shardkeep
from tests.support import faults
from tests.support.nodes import crash, refusing_puts, train

pytestmark = pytest.mark.filterwarnings("ignore:This job has one node")


def test_a_job_that_only_resumes_flushes_what_it_found(site):
    site.crash_after("aabb", [1, 2])
    faults.flip(*site.files("a", "rank-00000-0.shard"))
    assert site.job("bca", lambda me: me.resume()) == [(1, 2)] * 3
    assert site.in_root() == [(1, 1), (1, 2)] and not site.files("a") and not site.files("b")


def test_a_job_that_only_resumes_does_not_stop_one_that_runs(site):
    def live(me):
        me.save(1, True).result()
        me.save(2).result()
        if me.rank == 0:
            assert site.start("ab", lambda other: other.resume()) == [(1, 2)] * 2
        return me.save(3, True).result().step

    assert site.job("ab", live) == [3, 3] and "still runs" in site.warnings[0]


@pytest.mark.parametrize("end", ["crashes", "closes", "restarts", "is replaced elsewhere"])
def test_an_evaluator_that_outlasts_the_trainer_does_no_harm(tmp_path, end):
    def job(local="local"):
        return shardkeep.Checkpointer(tmp_path / "root", local=tmp_path / local)

    state = {"w": torch.tensor(0)}
    train(trainer := job())
    trainer.wait()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        evaluator = job()
        assert evaluator.resume(state).step == 3
        if end in ("crashes", "closes"):
            trainer.save(4, state, durable=False).result()
        trainer.close() if end == "closes" else crash(trainer)
        if end == "restarts":
            successor = job()
        elif end == "is replaced elsewhere":
            (successor := job("other")).resume(state)
            successor.save(1, state).result()
        claims = sorted((tmp_path / "root/writers").iterdir())
        evaluator.close()
        if end == "crashes":
            assert faults.steps_in(tmp_path / "root") == [1, 4]
        else:
            assert sorted((tmp_path / "root/writers").iterdir()) == claims
        if end in ("restarts", "is replaced elsewhere"):
            successor.resume(state)
            successor.save(4, state).result()
            successor.close()
    with job() as last:
        assert last.resume(state).step == 4


@pytest.mark.parametrize("first", [None, 3])
def test_a_look_at_an_older_step_does_not_forget_the_newest(site, first):
    site.crash_after("ab", [1, 2, 3])
    results = site.job("ab", lambda me: (me.resume(step=first), me.resume(step=1)))
    assert results == [((1, 3), (1, 1))] * 2
    assert site.in_root() == [(1, 1), (1, 3)] and not site.files("a")


def test_a_job_that_has_resumed_its_own_save_from_the_nodes_flushes_it_at_close(site):
    def body(me):
        me.save(1, True).result(), me.save(2).result()
        through, site.through = site.through, refusing_puts()
        resumed = me.resume()
        site.through = through
        return resumed

    assert site.job("a", body) == [(1, 2)] and site.in_root() == [(1, 1), (1, 2)]


def resume(me):
    return me.resume()


@pytest.mark.parametrize("step", [None, 2], ids=["at close", "before a rollback"])
def test_the_flush_keeps_the_rules_of_the_job_that_saved(site, step):
    def save(me):
        me.resume()
        me.save(7)

    site.crash_after("ab", [1, 2, 3, 5], durable=[3], keep_last=1, keep_every=2)
    site.job("ab", lambda me: (me.resume(), step and me.resume(step=step)), keep_last=1)
    assert site.in_root() == [(1, 2), (1, 3), (1, 5)] and not site.warnings
    site.job("ab", save, keep_last=1)
    assert "has kept step 2" in site.warnings[0] and (1, 2) in site.in_root()


def test_a_job_that_only_resumes_is_not_warned_of_rules_that_it_never_applies(site):
    site.crash_after("ab", [1, 2, 3], durable=[2])
    assert site.job("ab", resume, keep_last=1) == [(1, 3)] * 2 and not site.warnings
    assert site.in_root() == [(1, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize("part", ["step-00000002", "step-00000003"], ids=["flush", "save"])
def test_a_job_that_commits_nothing_neither_bars_the_flush_nor_hides_a_loss(site, part):
    def body(me):
        me.resume()
        if part.endswith("3"):
            return faults.outcome(me.save(3).result)

    site.crash_after("ab", [1, 2])
    fails = faults.failing(
        lambda verb, path: verb in ("put", "pwrite") and part in path, errno.EROFS
    )
    through, site.through = site.through, fails
    with faults.system_calls(fails):
        results = site.job("ab", body, crashes="3" in part)
    if "3" in part:
        assert all(isinstance(it, OSError) for it in results)
    else:
        assert results == [None] * 2 and "is not flushed" in site.warnings[0]
    site.through = through
    assert site.resumed("cd") == (1, 1) and "Steps may be lost" in site.warnings[0]
    assert site.job("ab", resume) == [(1, 2)] * 2 and not site.warnings
    assert site.in_root() == [(1, 1), (1, 2)]


def test_no_number_of_failed_restarts_hides_a_loss(site):
    site.crash_after("a", [1, 2])
    full = faults.failing(lambda name, path: name == "pwrite" and "00003-" in path, errno.ENOSPC)
    with faults.system_calls(full):
        for _ in range(20):
            (result,) = site.job(
                "a", lambda me: me.resume() and me.save(3).exception(), crashes=True
            )
            assert isinstance(result, shardkeep.StorageError)
    assert site.job("c", resume, local=None) == [(1, 1)] and "Steps may be lost" in site.warnings[0]


def test_the_flush_does_not_bury_a_later_job_that_has_only_its_nodes(site):
    site.crash_after("ab", [1, 2])
    through, site.through = site.through, refusing_puts("step-")
    site.crash_after("cd", [2, 3, 4])
    site.through = through
    assert site.job("ab", resume) == [(1, 2)] * 2 and "is not flushed" in site.warnings[-1]
    assert site.resumed("cd") == (2, 4)


def test_the_flush_does_not_stop_a_job_without_local_in_its_first_save(site):
    def train(me):
        me.resume()
        gate = site.gate("put", "step-00000002")
        future = me.save(2, True)
        assert gate.reached.wait(60)
        assert site.start("ab", resume) == [(1, 3)] * 2
        gate.opened.set()
        return future.result().step

    site.crash_after("ab", [1, 2, 3])
    assert site.job("x", train, local=None) == [2] and site.in_root()[-1] == (2, 2)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_save_that_was_flushed_under_a_new_name_is_lacking_only_if_damaged(site, is_damaged):
    site.crash_after("ab", [1, 2, 3])
    for node in "ab":
        shutil.copytree(site.folder / node, site.folder / node.upper())
    site.job("AB", resume)
    if is_damaged:
        record = max(path for path in site.objects if path.endswith("commit.msgpack"))
        site.objects[record] = site.objects[record][::-1]
    assert site.job("ab", lambda me: (me.resume(step=1), me.save(2).result().step))[0][1] == 2
    assert any("which the root lacks" in it for it in site.warnings) == is_damaged
    assert site.resumed("cd", step=3) == (1, 3)


def test_a_claim_that_found_no_room_does_not_bar_the_flush(site):
    def no_room(verb, path, act):
        if verb == "put" and "writers" in path:
            site.objects[path] = b""
            faults.refuse(errno.ENOSPC)
        return act()

    site.crash_after("ab", [1, 2])
    through, site.through = site.through, no_room
    assert site.job("ab", resume) == [(1, 2)] * 2 and "is not flushed" in site.warnings[0]
    site.through = through
    assert b"" in site.objects.values()
    assert site.job("ab", resume) == [(1, 2)] * 2 and site.in_root() == [(1, 1), (1, 2)]


def test_a_close_that_cannot_see_the_root_still_lets_go(site):
    def body(me):
        me.resume()
        site.through = faults.failing(lambda verb, path: True, errno.EACCES)

    site.crash_after("a", [1, 2])
    through = site.through
    assert site.job("a", body) == [None] and "is not flushed" in site.warnings[-1]
    site.through = through
    assert site.job("a", resume) == [(1, 2)] and site.in_root()[-1] == (1, 2)


def test_a_reader_that_opened_before_the_trainer_is_not_superseded(site):
    def body(me):
        site.crash_after("a", [1, 2])
        return me.resume(), me.resume(step=1)

    assert site.job("a", body) == [((2, 2), (2, 1))] and site.resumed("a") == (2, 2)


def test_without_locks_nothing_is_flushed_for_a_job_that_may_live(site, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks here")

    site.crash_after("ab", [1, 2])
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert site.job("ab", resume) == [(1, 2)] * 2 and "is not flushed" in site.warnings[0]
    assert site.in_root() == [(1, 1)]


@pytest.mark.parametrize("closes_during", [None, "writers", "commit"])
def test_an_evaluator_does_not_displace_a_trainer_that_has_yet_to_save(site, closes_during):
    """The trainer has restarted on other nodes, so nothing shows the evaluator that it runs."""

    def train(me):
        assert me.resume() == (1, 1)
        if not closes_during:
            assert site.start("ab", resume) == [(1, 3)] * 2
            return me.save(2, True).result().step
        gate = faults.Gate(lambda verb, path: verb == "put" and closes_during in path)
        site.through = gate
        with ThreadPoolExecutor() as pool:
            evaluator = pool.submit(site.start, "ab", resume)
            assert gate.reached.wait(60)
            saved = me.save(2, True).result()
            gate.opened.set()
            assert evaluator.result() == [(1, 3)] * 2
        return saved.step

    site.crash_after("ab", [1, 2, 3])
    assert site.job("c", train) == [2] and site.resumed("ab") == (2, 2)
    assert closes_during or site.resumed("cd", step=3) == (1, 3)


@pytest.mark.parametrize("nodes", ["ab", "bca"])
@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_fast_commit_that_a_job_passes_over_is_flushed_below_its_saves(site, nodes, rolls_back):
    def body(me):
        assert not rolls_back or me.resume(step=1) == (1, 1)
        me.save(2).result()

    site.crash_after("ab", [1, 2, 3])
    faults.flip(*site.files("b", "manifest.msgpack"))
    faults.flip(*site.files("a", "rank-00000-0.shard"))
    site.job(nodes, body, keep_last=1 + rolls_back)
    assert any("The nodes hold step 3" in it for it in site.warnings)
    assert site.in_root() == [(1, 1), (1, 3), (2, 2)] and not site.files("a")
    assert site.resumed("ab") == (2, 2) and site.resumed("ab", step=3) == (1, 3)


def test_a_job_saves_nothing_until_the_commit_that_it_passes_over_is_safe(site):
    site.crash_after("ab", [1, 2, 3])
    through, site.through = site.through, refusing_puts("step-00000003")
    errors = site.job("ab", lambda me: me.save(7).result())
    assert all("step 3 of an earlier job must be flushed first" in str(it) for it in errors)
    site.through = through
    assert site.steps_on("a") == [3] and site.resumed("ab") == (1, 3)


def test_a_commit_that_is_beyond_rescue_does_not_stop_a_new_run(site):
    site.crash_after("ab", [1, 2, 3])
    for node in "ab":
        faults.flip(*site.files(node, "rank-00000-0.shard"))
    assert site.job("ab", lambda me: me.save(7).result().step) == [7, 7]
    assert any("Step 3 is damaged on the nodes" in it for it in site.warnings)
    assert site.in_root() == [(1, 1), (2, 7)]


def test_a_job_that_only_resumes_removes_nothing_that_it_has_not_flushed(site):
    site.crash_after("ab", [1, 2], durable=[2])
    for path in [it for it in site.objects if "00002-" in it and ".shard" in it]:
        site.objects[path] = bytes(len(site.objects[path]))
    for _ in range(2):
        assert site.job("ab", resume) == [(1, 2)] * 2 and not site.warnings


@pytest.mark.filterwarnings("ignore:Steps may be lost")
def test_a_commit_that_a_rollback_by_copy_has_left_is_flushed_and_stays_abandoned(site):
    site.crash_after("ab", [1, 2, 3])
    shardkeep.copy("run", "run", step=1, filesystem=site.store)
    assert site.job("ab", lambda me: (me.resume(), me.save(2))[0]) == [(1, 1)] * 2
    assert site.in_root() == [(1, 1), (1, 3), (1, 1), (2, 2)]
    assert [it.step for it in shardkeep.checkpoints("run", filesystem=site.store)] == [1, 1, 2]


def test_a_commit_that_the_resume_could_not_read_is_not_tried_again(site):
    site.crash_after("ab", [1, 2, 3])
    for node in "ab":
        faults.flip(*site.files(node, "rank-00000-0.shard"))
    assert site.job("ab", lambda me: (me.resume(), me.save(2))[0]) == [(1, 1)] * 2
    assert len(site.warnings) == 1 and "Fell back to step 1" in site.warnings[0]
