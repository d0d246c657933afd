"""`shardkeep history`: what a run's jobs did, after retention has deleted their checkpoints."""

import json
import os
import re
import shutil
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import shardkeep
from shardkeep import cli
from shardkeep.coordinator import job_log_writer
from tests.released import runs_0_2
from tests.support import faults
from tests.support.faults import Objects, blank, run_job, state_of


def command(*words):
    return CliRunner().invoke(cli.app, ["history", *map(str, words)], catch_exceptions=False)


def report(root):
    return json.loads(command(root, "--json").stdout)


def column(root, key):
    return [job[key] for job in report(root)["jobs"]]


def resumes(root):
    return [[(it["step"], it["repeated_steps"]) for it in own] for own in column(root, "resumes")]


def test_jobs_resumes_and_rollbacks_outlive_retention(tmp_path):
    def first(rank, group):
        with shardkeep.Checkpointer(tmp_path, keep_last=2, process_group=group) as job:
            return [job.save(step, state_of(step)).result() for step in (10, 20, 30)]

    saved = faults.in_threads(2, first)[0]
    with pytest.raises(KeyError), shardkeep.Checkpointer(tmp_path, keep_last=2) as job:
        job.resume(blank(), step=20)
        job.save(25, state_of(25), metrics={"loss": 2, "note": "text"}), job.save(40, state_of(40))
        job.resume(blank(), step=25)
        job.save(26, state_of(26))
        raise KeyError
    run_job(tmp_path, [], keep_last=2)  # It only resumes.
    run_job(tmp_path, [50, 60, 70], keep_last=2)

    found = report(tmp_path)
    assert faults.steps_in(tmp_path) == [60, 70]
    assert column(tmp_path, "world_size") == [2, 1, 1] and column(tmp_path, "saves") == [3, 3, 3]
    assert column(tmp_path, "end") == ["closed", "failed", "closed"]
    assert resumes(tmp_path) == [[], [(20, 10), (25, 1)], [(26, 14)]]
    one, two, _ = found["jobs"]
    assert one["longest_pause"] == max(it.timings["pause"] for it in saved)
    assert two["resumes"][0]["saved"] == pytest.approx(saved[1].created.timestamp(), abs=1e-5)
    assert two["checkpoints"][0]["metrics"] == {"loss": 2} and not two["checkpoints"][0]["exists"]
    lost = [it["lost_seconds"] for job in found["jobs"] for it in job["resumes"]]
    assert found["repeated_steps"] == 25 and found["lost_seconds"] == pytest.approx(sum(lost))
    assert "3 jobs" in (text := command(tmp_path).stdout) and "at least 25 steps" in text


def test_a_killed_job_is_counted_up_to_its_last_save_and_its_unfinished_one(tmp_path):
    with shardkeep.Checkpointer(tmp_path / "live", keep_last=2) as job:
        for step in range(1, 6):
            last = job.save(step, state_of(step)).result()
        job.wait()
        killed = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    faults.leave_uncommitted(killed / os.path.basename(last))
    run_job(killed, [5, 6, 7], keep_last=2)
    assert column(killed, "end") == [None, "closed"] and column(killed, "last_step") == [4, 7]
    assert column(killed, "saves") == [4, 3] and resumes(killed) == [[], [(4, 1)]]


@pytest.mark.filterwarnings("ignore:This job has one node")
def test_fast_saves_are_sampled_and_write_nothing_to_the_root(tmp_path, monkeypatch):
    def through(verb, path, act):
        puts.extend([path] * (verb == "put"))
        return act()

    monkeypatch.setattr(job_log_writer, "_SECONDS_BETWEEN_WRITES", 0)
    monkeypatch.setattr(job_log_writer, "_MOST_SAVES", 4)
    store = Objects({}, through)
    puts = []
    with shardkeep.Checkpointer("run", local=tmp_path / "local", filesystem=store) as job:
        job.save(0, state_of(0)), job.wait()
        puts.clear()
        for step in range(1, 13):
            job.save(step, state_of(step), durable=False).result()
        assert puts == []
    for name, data in store.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (found,) = report(tmp_path / "run")["jobs"]
    assert found["saves"] == 13 and [it["step"] for it in found["checkpoints"]] == [0, 1, 5, 9, 12]


def test_a_log_that_cannot_be_written_or_read_costs_only_detail(tmp_path):
    with faults.system_calls(faults.failing(lambda _, path: "writers/history" in str(path))):
        run_job(tmp_path, [1, 2, 3])
    run_job(tmp_path, [4])
    faults.flip(next(tmp_path.glob("writers/history/*")), 20)
    shardkeep.copy(tmp_path, tmp_path, step=2)
    assert column(tmp_path, "last_step") == [3, 4, 2]
    assert resumes(tmp_path) == [[], [(3, 0)], []]


def test_a_copy_is_no_killed_job_and_only_steps_that_are_trained_again_are_repeated(tmp_path):
    run_job(tmp_path, [10, 20, 90])
    shardkeep.copy(tmp_path, tmp_path, step=20)
    with pytest.warns(shardkeep.CheckpointWarning, match="abandoned"):
        shardkeep.copy(tmp_path, tmp_path, step=90)
    run_job(tmp_path, [100])
    assert column(tmp_path, "end") == ["closed", "copy", "copy", "closed"]
    assert resumes(tmp_path) == [[], [], [], [(90, 0)]]
    first, *_, last = report(tmp_path)["jobs"]
    assert last["resumes"][0]["saved"] == first["checkpoints"][-1]["time"]

    shardkeep.copy(tmp_path, tmp_path, step=10)
    run_job(tmp_path, [15])
    run_job(tmp_path, [200])
    assert resumes(tmp_path)[-2:] == [[(10, 5)], [(15, 85)]]


def test_the_roots_of_an_earlier_release_have_a_history_and_an_empty_folder_has_none(tmp_path):
    shutil.unpack_archive(runs_0_2.ARCHIVE, tmp_path)
    roots = [it.parent for it in tmp_path.rglob("writers")]
    assert roots and all(column(it, "job") for it in roots)
    assert all(command(it, "--html", tmp_path / "page.html").exit_code == 0 for it in roots)
    with pytest.raises(shardkeep.CheckpointNotFoundError):
        command(tmp_path / "nothing")


@pytest.mark.parametrize(
    "values", [(3, 2, 1), (0, 0, 0), (1e308, -1e200, float("nan")), (5e-324, 0, 0)]
)
def test_the_page_has_the_charts_escapes_names_and_fetches_nothing(tmp_path, values):
    name = "<script>loss\x1b"
    with shardkeep.Checkpointer(tmp_path / "run", keep_last=1) as job:
        for step, value in enumerate(values):
            job.save(step, state_of(step), metrics={name: value})
    command(tmp_path / "run", "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    timeline, curve = map(ElementTree.fromstring, re.findall("<svg.*?</svg>", page))
    titles = [it.text for it in timeline.iter("title")]
    assert titles == ["Job 1, step 0, deleted", "Job 1, step 1, deleted", "Job 1, step 2"]
    assert curve.find("circle") is not None and "&lt;script&gt;loss" in page
    assert not re.search(r"<script|\x1b|https?:|src=|\bnan\b|\binf\b", page)


def test_the_page_replaces_an_earlier_page_and_no_file_of_the_users(tmp_path):
    page, own = tmp_path / "page.html", tmp_path / "index.html"
    own.write_text("<!doctype html>My notes")
    with shardkeep.Checkpointer(tmp_path / "run") as job:
        for step in (1, 2):
            job.save(step, state_of(step)).result()
            command(tmp_path / "run", "--html", page)
            assert f"Job 1, step {step}" in page.read_text()
    with pytest.raises(shardkeep.UsageError, match="did not write it"):
        command(tmp_path / "run", "--html", own)
    assert own.read_text() == "<!doctype html>My notes"


def test_a_pipe_is_replaced_neither_by_the_page_nor_by_an_export(tmp_path):
    shardkeep.save(state_of(1), tmp_path / "run")
    os.mkfifo(pipe := tmp_path / "pipe.pt")
    with pytest.raises(shardkeep.UsageError, match="not a regular file"):
        command(tmp_path / "run", "--html", pipe)
    with pytest.raises(shardkeep.UsageError, match="not a regular file"):
        shardkeep.export(tmp_path / "run", pipe)
    assert pipe.is_fifo()


@pytest.mark.parametrize("values", [(3e-4, 3e-4), (0.69314, 0.693141), (1000.1, 1000.2), (1e20,)])
def test_an_axis_lies_close_around_its_values_and_its_labels_differ(tmp_path, values):
    with shardkeep.Checkpointer(tmp_path / "run") as job:
        for step, value in enumerate(values):
            job.save(step, state_of(step), metrics={"lr": value})
    command(tmp_path / "run", "--html", tmp_path / "page.html")
    _, curve = re.findall("<svg.*?</svg>", (tmp_path / "page.html").read_text())
    labels = [float(it.replace(",", "")) for it in re.findall('"end">(.*?)<', curve)]
    assert len(set(labels)) == len(labels) > 1
    assert labels == pytest.approx([values[0]] * len(labels), rel=0.05)
