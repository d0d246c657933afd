"""The commands on a `local` directory, which real jobs have left or still use."""

import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest
import torch

import shardkeep
from harness.ranks import Group
from shardkeep.cli import local_folders
from shardkeep.shard_io.storage.paths import locate
from tests.cli.test_cli import run  # noqa: F401
from tests.formats.samples import flip
from tests.support import nodes

# ruff: noqa: F811
_jobs = []


def save_steps(rank, folder, size, steps):
    """Leaves the job open, in the rank's process."""
    if not _jobs:
        _jobs.append(shardkeep.Checkpointer(folder / "root", local=folder / "abcd"[rank]))
    for step in steps:
        state = nodes.share_of(step, rank, size)
        _jobs[0].save(step, state, metrics={"loss": 0.5}, durable=False).result()
        _jobs[0].wait()


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Three nodes of a job that was killed after step 4. The root has step 1."""
    folder = tmp_path_factory.mktemp("killed")
    with Group(3) as group:
        group.run(save_steps, folder, 3, range(1, 5))
    return folder


@pytest.fixture
def local(killed, tmp_path):
    return shutil.copytree(killed / "a", tmp_path / "a")


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def commit_in(local):
    (record,) = local.glob("*/*/step-*/commit.msgpack")
    return record.parent


def test_ls_shows_what_a_killed_job_left(run, killed, local):
    rows = {row["status"]: row for row in run("ls", local, "--json").json}
    commit = rows["committed"]
    assert (commit["step"], commit["ranks"], commit["world_size"]) == (4, [0, 2], 3)
    assert commit["root"] == str(killed / "root") and not commit["in_use"]
    assert commit["parent"].startswith("step-00000001-") and rows["spare"]["nbytes"]
    for path in (local, *list(commit_in(local).parents)[:2], commit_in(local)):
        text = run("ls", path).out
        assert re.search(r"4 .* 0,2 of 3 +committed .* loss=0.5", text), text
        assert "no job uses them" in text


@pytest.mark.parametrize("command", ["ls", "clean"])
def test_ls_and_clean_do_not_import_torch(local, command):
    words = [sys.executable, "-X", "importtime", "-m", "shardkeep", command, local]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "step-00000004" in done.stdout
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)


def test_clean_waits_for_a_restart_and_says_what_would_be_lost(run, local):
    before = files(local)
    assert "may yet be restarted" in run("clean", local, "--delete").out
    dry = run("clean", local, "--idle", "0").out
    assert "Step 4 is a fast commit, and the root had step 1" in dry and "dry run" in dry
    assert files(local) == before

    for path in local.rglob("*"):
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    assert "loses the steps that the root lacks" in run("clean", local, "--delete").out
    assert [path.name for path in local.glob("*/*")] == ["node"]
    assert "no save of yours" in run("ls", local).out


def test_clean_leaves_what_is_not_ours(run, local, tmp_path):
    commit = commit_in(local)
    (commit / "notes").write_text("mine")
    elsewhere = shutil.copytree(commit, tmp_path / "elsewhere")
    commit.with_name(f"{commit.name}7").symlink_to(elsewhere)
    kept = files(elsewhere)
    assert "holds other files" in run("clean", local, "--idle", "0", "--delete").out
    assert os.listdir(commit) == ["notes"] and files(elsewhere) == kept


def test_clean_spares_a_live_job_until_it_is_killed(run, tmp_path):
    clean = ("clean", tmp_path / "a", "--idle", "0", "--delete", "--json")
    with Group(2) as group:
        group.run(save_steps, tmp_path, 2, [1, 2, 3])
        assert "(a job uses them)" in run("ls", tmp_path / "a").out
        group.start(save_steps, tmp_path, 2, range(4, 20))
        while not group.pipes[0].poll():
            assert {row["reason"] for row in run(*clean).json} == {"a running job uses them"}
        group.results()
    assert {row["action"] for row in run(*clean).json} == {"removed"}

    # The partner holds both shards, so the step can still be had.
    assert run("export", commit_in(tmp_path / "b"), tmp_path / "last.pt").code == 0
    assert torch.equal(torch.load(tmp_path / "last.pt")["rows"], nodes.whole(19))


def test_clean_spares_a_job_that_has_resumed_and_not_yet_saved(tmp_path):
    def clean_beside(me):
        assert me.resume() == (1, 3)
        words = ("clean", tmp_path / "a", "--idle", "0", "--delete", "--json")
        done = subprocess.run([sys.executable, "-m", "shardkeep", *words], capture_output=True)
        return {row["reason"] for row in json.loads(done.stdout)}

    site = nodes.Site(tmp_path)
    site.crash_after("a", [1, 2, 3])
    assert site.job("a", clean_beside, crashes=True) == [{"a running job uses them"}]
    assert site.resumed("a") == (1, 3)


@pytest.mark.parametrize("name", ["rank-00002-0.shard", "manifest.msgpack", "commit.msgpack"])
def test_verify_checks_what_the_node_holds(run, local, name):
    assert (
        run("verify", local).out == f"intact  {commit_in(local)} (the shards on this node: 0,2)\n"
    )
    path = commit_in(local) / name
    flip(path, path.read_bytes()[:40])
    result = run("verify", local, "--all")
    assert result.code == 4 and name in result.err


def test_verify_names_a_short_shard_and_an_absent_step(run, local):
    assert run("verify", local, "--step", 3).code == 3
    assert run("verify", local, "--step", "best").code == 2
    os.truncate(commit_in(local) / "rank-00000-0.shard", 9)
    assert "rank 0" in run("verify", local, "--step", 4).err
    assert "damaged" in run("ls", local).out


def test_other_commands_say_that_it_is_a_local(run, killed, local, tmp_path):
    root, out = killed / "root", tmp_path / "out"
    for words in (
        *([command, local] for command in ("show", "pin", "unpin", "follow")),
        *(["export", local, out], ["diff", root, local], ["cp", local, out], ["cp", root, local]),
    ):
        result = run(*words)
        assert result.code == 2 and "not a root but a `local` directory" in result.err, words
    assert "holds 2 of its 3 shards" in run("export", commit_in(local), out).err
    assert not out.exists()


def test_a_root_is_not_taken_for_a_local_whatever_its_name(tmp_path):
    root = tmp_path / str(os.getuid()) / "0123456789abcdef"
    saved = shardkeep.save({"a": 1}, root)
    (root / "root").write_text("a file of the user's")
    for path in (saved.path, root, root.parent, tmp_path):
        assert local_folders.find(locate(path)) is None
