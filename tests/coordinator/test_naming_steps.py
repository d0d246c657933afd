"""A step names the current lineage's checkpoint, and a restart does not repeat a rollback."""

import os
import shutil
from pathlib import Path

import pytest

import shardkeep
from harness import torchrun
from shardkeep import CheckpointWarning
from shardkeep.common import launcher
from tests.support import faults
from tests.support.faults import blank, run_job, state_of, which


def go_back(root, step, saves, job, **options):
    """Returns the step that the job has resumed."""
    with shardkeep.Checkpointer(root, **options) as checkpointer:
        resumed = checkpointer.resume(blank(), step=step)
        for it in saves:
            checkpointer.save(it, state_of(it, job))
    return resumed.step


@pytest.fixture
def undone(tmp_path):
    """Job 1 saved 100 to 300, job 2 another 200 and 250, and job 3 went on from 300."""
    run_job(tmp_path / "run", [100, 200, 300])
    go_back(tmp_path / "run", 100, [200, 250], 2)
    with pytest.warns(CheckpointWarning, match=r"step-00000300\S+ is abandoned"):
        go_back(tmp_path / "run", 300, [400], 3)
    return tmp_path / "run"


def job_taken_by(call, source, **step):
    if call == "resume":
        with shardkeep.Checkpointer(source) as checkpointer:
            found = checkpointer.resume(blank(), **step)
    elif call == "load":
        return which(shardkeep.load(source, **step))[0]
    else:
        second = {"restore": [blank()], "copy": [Path(source).parent / "copy"]}.get(call, [])
        found = getattr(shardkeep, call)(source, *second, **step)
    return int(Path(found.path).name.split("-")[2]) if call != "copy" else faults.restored(found)[0]


@pytest.mark.parametrize("call", ["resume", "restore", "load", "verify", "pin", "copy"])
def test_a_step_is_looked_for_in_the_current_lineage_first(undone, call):
    assert job_taken_by(call, undone, step=200) == 1
    with pytest.warns(CheckpointWarning, match=r"step-00000250\S+ is abandoned"):
        assert job_taken_by(call, undone, step=250) == 2


def test_a_step_that_only_an_earlier_run_has_is_taken_with_a_warning(tmp_path):
    run_job(tmp_path, [100, 200])
    with pytest.warns(CheckpointWarning, match="starts a new run"):
        run_job(tmp_path, [100], job=2, resume=False)
    assert job_taken_by("load", tmp_path, step=100) == 2
    with pytest.warns(CheckpointWarning, match="is of another run"):
        assert job_taken_by("load", tmp_path, step=200) == 1


def test_an_abandoned_checkpoint_that_is_named_by_its_path_warns_too(undone):
    (path,) = undone.glob("step-00000200-2-*")
    with pytest.warns(CheckpointWarning, match="is abandoned"):
        assert shardkeep.restore(path, blank()).marks == {"abandoned"}


def test_listing_and_following_leave_out_what_is_abandoned(undone):
    assert [it.step for it in shardkeep.checkpoints(undone)] == [100, 200, 300, 400]
    assert list(shardkeep.follow(undone, timeout=0)) == shardkeep.checkpoints(undone)
    everything = shardkeep.checkpoints(undone, all=True)
    assert [it.step for it in everything if it.marks == {"abandoned"}] == [200, 250]


def test_a_checkpoint_that_another_tool_has_put_on_top_of_a_run_is_named(tmp_path):
    for step in (1, 2):
        (foreign,) = run_job(tmp_path / "other", [step])
    run_job(tmp_path / "run", [7])
    shutil.copytree(foreign, tmp_path / "run" / Path(foreign).name)
    with pytest.warns(CheckpointWarning, match="counts as newer than step 7"):
        assert faults.restored(tmp_path / "run") == (1, 2)


def torchrun_env(run="none", count=0, agent="/logs/a"):
    return {
        "TORCHELASTIC_RUN_ID": run,
        "TORCHELASTIC_RESTART_COUNT": str(count),
        "TORCHELASTIC_ERROR_FILE": f"{agent}/attempt_{count}/0/error.json",
    }


def slurm_env(job, count=0):
    return {"SLURM_JOB_ID": job} | ({"SLURM_RESTART_COUNT": str(count)} if count else {})


LAUNCHES = {
    "torchrun restarts its workers": (torchrun_env(), torchrun_env(count=1), True),
    "a node joins": (torchrun_env("r"), torchrun_env("r"), True),
    "Slurm requeues": (slurm_env("7"), slurm_env("7", 1) | torchrun_env("new"), True),
    "by hand": ({}, {}, False),
    "torchrun again by hand": (torchrun_env("r"), torchrun_env("r", 0, "/logs/b"), False),
    "a new launch that fails early": (torchrun_env("r"), torchrun_env("r", 1, "/logs/b"), False),
    "again in one allocation": (slurm_env("7"), slurm_env("7"), False),
    "another Slurm job is requeued": (slurm_env("7"), slurm_env("8", 1), False),
}


@pytest.mark.parametrize("case", LAUNCHES)
def test_only_a_restart_of_the_same_launch_goes_on_instead_of_back(tmp_path, monkeypatch, case):
    first, second, is_restart = LAUNCHES[case]
    run_job(tmp_path, [20, 30], keep_last=2)
    monkeypatch.setattr(os, "environ", first)
    go_back(tmp_path, 20, [21, 89], 2, keep_last=2 if is_restart else 3)
    monkeypatch.setattr(os, "environ", second)
    for process, newest in enumerate([89, 90] if is_restart else [20]):
        monkeypatch.setattr(launcher, "_PROCESS", f"process {process}")
        with pytest.warns(CheckpointWarning, match="began at step 20 too, and has reached step"):
            assert go_back(tmp_path, 20, [90], 3) == newest


def test_a_job_whose_first_node_was_replaced_is_a_restart_by_the_agent_that_is_left(monkeypatch):
    def launches(*agents):
        monkeypatch.setattr(launcher, "_PROCESS", agents[0])
        for agent in agents:
            monkeypatch.setattr(os, "environ", torchrun_env(agent=agent))
            yield launcher.this_launch()

    recorded = launcher.ids_of(list(launches("/a", "/b")))
    assert launcher.is_restart(list(launches("/c", "/b")), recorded)
    assert not launcher.is_restart(list(launches("/c", "/d")), recorded)


def test_a_rollback_by_copy_holds_when_the_job_that_it_stops_is_restarted(tmp_path, monkeypatch):
    run_job(tmp_path, [20])
    monkeypatch.setattr(os, "environ", torchrun_env())
    go_back(tmp_path, 20, [70, 80], 2)
    shardkeep.copy(tmp_path, tmp_path, step=70)
    monkeypatch.setattr(launcher, "_PROCESS", "another")
    with pytest.warns(CheckpointWarning, match="does not go back again"):
        assert go_back(tmp_path, 20, [], 3) == 70


@faults.goes_back_again
def test_a_restarted_job_can_still_go_back_on_purpose(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", torchrun_env(count=1))
    run_job(tmp_path, [20, 30])
    go_back(tmp_path, 20, [21], 2)
    assert go_back(tmp_path, 20, [22], 2) == 20  # The same process is no restart of itself.
    monkeypatch.setattr(launcher, "_PROCESS", "another")
    with shardkeep.Checkpointer(tmp_path) as checkpointer:
        checkpointer.resume(blank())
        checkpointer.save(23, state_of(23))
        assert checkpointer.resume(blank(), step=20).step == 20


SCRIPT = """
import os, sys
import torch.distributed as dist
import shardkeep

restarts = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store = dist.PrefixStore(str(restarts), next(dist.rendezvous("env://"))[0])
dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
state = {"history": []}
with shardkeep.Checkpointer(sys.argv[1], keep_last=2) as checkpointer:
    for step in range(checkpointer.resume(state, step=2).step + 1, 10):
        state["history"].append((step, restarts))
        checkpointer.save(step, state).result()
        if step == 6 and not restarts:
            dist.barrier()
            os._exit(1)
"""


@pytest.mark.slow
def test_a_script_that_names_a_step_goes_on_when_torchrun_restarts_it(tmp_path):
    with shardkeep.Checkpointer(tmp_path / "run", keep_last=2) as checkpointer:
        for step in (2, 3):
            checkpointer.save(step, {"history": []})
    (tmp_path / "train.py").write_text(SCRIPT)
    output = torchrun.run(2, tmp_path / "train.py", tmp_path / "run", restarts=3)
    assert "does not go back again" in output
    history = shardkeep.load(tmp_path / "run")["history"]
    assert history == [(step, int(step > 6)) for step in range(3, 10)]
