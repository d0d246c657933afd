"""Roots that share a `local`: two at one address, one at two, and one that was made again."""

import os
import shutil
import time

import pytest
import torch

import shardkeep
from tests.support.nodes import Site, crash, kinds, refusing_puts, train

pytestmark = pytest.mark.filterwarnings("ignore:This job has one node")


@pytest.fixture
def other(site):
    """Another store, whose root has the same address and the same nodes."""
    return Site(site.folder)


def age(local, days):
    for folder in local.glob("*/*/step-*"):
        os.utime(folder, (time.time() - days * 86400,) * 2)


def test_two_roots_at_one_address_leave_each_others_fast_commits_alone(site, other):
    for steps in ([1, 2], [3, 4]):  # Its epoch is thus above the other's first, and below its last.
        site.crash_after("ab", steps)
    for steps in ([11, 12], [13], [14, 15]):
        other.crash_after("ab", steps)
    assert site.resumed("ab") == (2, 4) and not site.warnings
    site.job("ab", lambda me: (me.resume(), me.save(5)))
    assert site.steps_on("a") == [15] and other.resumed("ab") == (3, 15) and not other.warnings


def test_a_later_job_of_another_root_at_the_address_stops_no_job(site, other):
    def body(me):
        me.save(1).result(), me.save(2).result()
        if me.rank == 0:
            age(site.folder / "a", days=30)
            assert other.start("ab", lambda it: it.save(9).result().step, crashes=True) == [9, 9]
            assert site.steps_on("a") == [2, 9]
        return [me.save(step).result().step for step in (3, 4)]

    assert site.job("ab", body, crashes=True) == [[3, 4]] * 2
    assert site.resumed("ab") == (1, 4) and other.resumed("ab") == (1, 9)


@pytest.mark.parametrize("days", [6, 8])
def test_the_files_of_a_deleted_root_go_after_a_week(site, days, caplog):
    site.crash_after("a", [1, 2])
    site.objects.clear()
    age(site.folder / "a", days)
    site.job("a", lambda me: (me.resume(), me.save(7)))
    assert site.steps_on("a", "*") == [2] * (days < 7)
    assert ("`shardkeep clean` frees its room" in caplog.text) == (days < 7)


def opened(tmp_path, root):
    return shardkeep.Checkpointer(tmp_path / root, local=tmp_path / "local")


@pytest.mark.parametrize("saves", [False, True])
def test_a_root_finds_its_fast_commit_under_another_address(tmp_path, saves):
    train(job := opened(tmp_path, "root"))
    crash(job)
    (tmp_path / "root").rename(tmp_path / "moved")
    with opened(tmp_path, "moved") as job:
        state = {"w": torch.tensor(0)}
        assert job.resume(state).step == state["w"] == 3
        saves and job.save(4, state)
    assert shardkeep.load(tmp_path / "moved", step=3 + saves)["w"] == 3

    age(tmp_path / "local", days=8)
    with opened(tmp_path, "moved") as job:
        job.resume(state)
        job.save(5, state)
    assert [it.name for it in (tmp_path / "local").glob("*/*")] == ["node"]


@pytest.mark.filterwarnings("ignore:Steps may be lost")
@pytest.mark.parametrize("is_live", [False, True])
def test_a_copy_of_a_root_takes_nothing_from_the_original(tmp_path, is_live):
    train(original := opened(tmp_path, "root"))
    original.wait() if is_live else crash(original)
    shutil.copytree(tmp_path / "root", tmp_path / "copy")
    state = {"w": torch.tensor(0)}
    with opened(tmp_path, "copy") as job:
        assert job.resume(state).step == (1 if is_live else 3)
        job.save(9, state)
    if is_live:
        crash(original)
    with opened(tmp_path, "root") as job:
        assert job.resume(state).step == 3


@pytest.mark.parametrize("durable", [[], [2]], ids=["from the nodes", "from both"])
def test_a_root_that_may_not_be_written_is_resumed(site, durable):
    def body(me):
        resumed.append(me.resume())

    site.crash_after("ab", [1, 2], durable=durable)
    site.through, resumed = refusing_puts(), []
    at_close = kinds(site.job("ab", body))
    assert resumed == [(1, 2)] * 2
    assert at_close == {type(None)} and bool(site.warnings) != bool(durable)
    assert site.resumed("ab") == (1, 2)
