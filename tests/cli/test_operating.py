"""The commands for a run that is under way: pin, unpin, follow, cp, thin and rm."""

import json
import subprocess
import sys

import shardkeep
from tests.support.faults import restored, run_job, state_of


def command(*words):
    words = [sys.executable, "-m", "shardkeep", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True, timeout=240)


def test_the_best_step_is_pinned_listed_copied_and_unpinned(tmp_path):
    root = tmp_path / "run"
    with shardkeep.Checkpointer(root, keep_best=("loss", "min", 1)) as job:
        best = job.save(1, state_of(1), metrics={"loss": 1}).result()
        job.save(2, state_of(2), metrics={"loss": 2})
    assert command("pin", root, "--step", "best").stdout == f"Pinned {best.path}\n"
    assert "committed,best,pinned" in command("ls", root).stdout
    copied = json.loads(command("cp", root, tmp_path / "fork", "--step", "best", "--json").stdout)
    assert restored(copied["path"]) == restored(tmp_path / "fork") == (1, 1)
    assert json.loads(command("unpin", best.path, "--json").stdout)["pinned"] is False
    assert not any(it.pinned for it in shardkeep.checkpoints(root))
    refused = command("pin", root, "--step", "last")
    assert refused.returncode == 2 and "or best" in refused.stderr


def test_follow_prints_each_path_and_holds_it_while_a_command_runs(tmp_path):
    saved = run_job(tmp_path, [1, 2])
    assert command("follow", tmp_path, "--timeout", "0").stdout.split() == [it.path for it in saved]
    listed = command("follow", tmp_path, "--timeout", "0", "--", "ls", "-1")
    assert listed.returncode == 0 and listed.stdout.count("held-") == 2
    failed = command("follow", tmp_path, "--", "sh", "-c", "exit 9")
    assert failed.returncode == 9 and "step 1" in failed.stderr
    assert not list(tmp_path.rglob("held-*"))


def test_thin_and_rm_stop_at_the_last_resumable_checkpoint(tmp_path):
    first, second = run_job(tmp_path, [1, 2])
    thinned = command("thin", tmp_path, "--step", 1, "--only", "weights", "--only", "more")
    assert thinned.stdout == f"Thinned {first.path}\n"
    assert "committed,thinned" in command("ls", tmp_path).stdout
    assert command("follow", tmp_path, "--after", 1, "--timeout", 0).stdout == f"{second.path}\n"
    refused = command("rm", tmp_path, "--step", 2)
    assert refused.returncode == 2 and "--force" in refused.stderr
    assert json.loads(command("rm", tmp_path, "--force", "--json").stdout) == {"path": second.path}
    assert list(shardkeep.load(tmp_path)) == ["weights", "more"]
