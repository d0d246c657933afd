"""Short runs of the chaos trials, and the judge of the one with nodes."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import needs, s3
from tests.chaos import namespaces
from tests.chaos.nodes import judge, reference
from tests.chaos.nodes.faults import FAULTS, local_full
from tests.chaos.nodes.journal import ROOT

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has torch")


def table_of(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    lines = (line.split("|")[1:-1] for line in result.stdout.splitlines() if line.startswith("| "))
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines}


@forks
@pytest.mark.slow
def test_the_chaos_trial_finds_no_fault_in_us_and_does_in_the_others():
    rows = table_of("tests.chaos", "--trials=3", "--s3=1", "--others=1")
    assert all("exact" in rows[name][0] for name in ("kill", "two jobs", "zombie"))
    assert rows["flipped bit"][0] == rows["truncation"][0] == "3 fell back"
    assert rows["rollback"] == ["3 fell back", "", "", ""]
    assert rows["truncation"][1:] == ["1 unreadable"] * 3


@forks
@pytest.mark.slow
def test_the_tier_meets_each_fault_once_and_the_trial_finds_its_controls():
    if not s3.minio():
        needs.missing("MinIO")
    rows = table_of("tests.chaos.nodes", f"--trials={len(FAULTS)}", "--timeout=10")
    outcomes = {name: cells[0].removeprefix("1 ") for name, cells in rows.items()}
    assert outcomes["control: all nodes wiped in secret"] == judge.LOST
    assert outcomes["control: one wrong bit saved"] == judge.WRONG
    assert outcomes["closed and all nodes lost"] == judge.EXACT
    for fault in FAULTS:
        if fault is not local_full or namespaces.are_allowed():
            assert outcomes[fault.__name__.replace("_", " ")] in judge.HARMLESS


ROWS = 9
LOSS = "Steps may be lost: no node has the shards of rank 1."
IN_THE_ROOT = "step-00000002-1-a-1"


def event(kind, job=None, **details):
    return SimpleNamespace(kind=kind, job=job, **details)


def verdict(*later, got, warnings=(), nodes=(0, 1, 2), altered=None, commits=(IN_THE_ROOT,)):
    """Job 1 saved step 2 durably and steps up to 4 fast, and began step 5. Job 2 resumes `got`.

    If that is a string, it is the error with which each rank ends.
    """
    events = [event("started", 1, nodes=(0, 1, 2))]
    for step in range(1, 5):
        events += [event("begun", 1, step=step), event("saved", 1, step=step, durable=step == 2)]
    events += [event("begun", 1, step=5), *later, event("started", 2, nodes=nodes, commits=commits)]
    for rank in range(len(nodes)):
        if isinstance(got, str):
            events.append(event("ended", 2, rank=rank, error=got))
            continue
        stamp = (1, got) if got else (0, 0)
        parts = reference.restored(*stamp, 3, rank, len(nodes), ROWS)
        if altered and rank == 1:
            parts[altered] = reference.values(1, 3, 0, len(nodes), ROWS)[altered]
        found = {"stamp": stamp, "digests": reference.digests(parts), "warnings": warnings}
        events.append(event("resumed", 2, rank=rank, step=got, **found))
    return judge.verdict(events, 2, ROWS)


def damaged(*places):
    return [event("damaged", place=place, commit=IN_THE_ROOT) for place in places]


def test_after_one_loss_the_judge_takes_nothing_older_than_the_last_acknowledged_save():
    assert verdict(*damaged(1), got=4) == verdict(*damaged(1), got=5) == judge.EXACT
    assert verdict(*damaged(1), got=3, warnings=[LOSS]) == judge.LOST
    assert verdict(*damaged(1, 1), got=None, warnings=[LOSS]) == judge.LOST
    assert verdict(*damaged(1), got="CorruptCheckpointError", commits=()) == judge.UNREADABLE


@pytest.mark.parametrize("part", list(reference.values(0, 0, 0, 1, ROWS)))
def test_the_judge_finds_any_part_that_is_from_another_save(part):
    assert verdict(got=4, altered=part) == judge.WRONG


def test_the_judge_finds_a_step_that_was_never_saved():
    assert verdict(got=6) == judge.WRONG


def test_after_two_losses_the_judge_wants_a_warning_of_the_loss():
    assert verdict(*damaged(0, 2), got=2, warnings=[LOSS]) == judge.FELL_BACK
    assert verdict(*damaged(0, 2), got=2) == judge.SILENT
    other_size = {"nodes": (0, 1), "warnings": ["own_noise was left as it is."]}
    assert verdict(*damaged(0), got=2, **other_size) == judge.SILENT


def test_the_judge_takes_an_error_only_if_it_names_damage_and_the_root_has_nothing_intact():
    assert verdict(*damaged(0, 2, ROOT), got="CorruptCheckpointError") == judge.REFUSED
    assert verdict(*damaged(0, 2), got="CorruptCheckpointError") == judge.UNREADABLE
    assert verdict(*damaged(0, 2, ROOT), got="RankLostError") == judge.UNREADABLE


def test_no_loss_of_nodes_excuses_the_loss_of_what_is_in_the_root():
    assert verdict(*damaged(0, 2), got=1, warnings=[LOSS]) == judge.LOST
    assert verdict(*damaged(0, 2, ROOT), got=1, warnings=[LOSS]) == judge.FELL_BACK
    flushed_unasked = (IN_THE_ROOT, "step-00000003-1-a-2")
    assert verdict(*damaged(0, 2), got=2, warnings=[LOSS], commits=flushed_unasked) == judge.LOST
    closed = event("ended", 1, error=None)
    assert verdict(closed, *damaged(0, 1, 2), got=2, warnings=[LOSS]) == judge.LOST


def test_the_judge_takes_nothing_from_before_the_root_was_deleted():
    assert verdict(event("deleted", spares=None), got=None, commits=()) == judge.AFRESH
    assert verdict(event("deleted", spares=None), got=4, commits=()) == judge.STALE
