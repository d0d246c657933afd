"""What a job tells of its own speed."""

import logging
import time
import warnings

import pytest
import torch

import shardkeep
from shardkeep.common import timings
from shardkeep.common.timings import RankStats
from tests.support import faults
from tests.support.faults import Objects, blank, state_of


def test_results_and_log_records_carry_the_same_flat_numbers(tmp_path, caplog):
    caplog.set_level(logging.INFO, "shardkeep")
    with shardkeep.Checkpointer(tmp_path) as job:
        saved = job.save(3, state_of(3)).result()
        resumed = job.resume(blank())
    assert saved == resumed == shardkeep.checkpoints(tmp_path)[0] and len({saved, resumed}) == 1
    assert " ".join(saved.timings) == "pause wait walk copy write commit total slowest_rank"
    assert " ".join(resumed.timings) == "choose match read apply total slowest_rank"
    for checkpoint, record in zip([saved, resumed], caplog.records, strict=True):
        assert record.timings == checkpoint.timings and record.step == 3
        for name, value in checkpoint.timings.items():
            assert getattr(record, name) == value and 0 <= value <= checkpoint.timings["total"]


def test_a_program_whose_log_records_have_a_step_of_their_own_keeps_it(tmp_path, caplog):
    def with_step(*args, **options):
        record = plain(*args, **options)
        record.step = "mine"
        return record

    caplog.set_level(logging.INFO, "shardkeep")
    plain = logging.getLogRecordFactory()
    logging.setLogRecordFactory(with_step)
    try:
        with shardkeep.Checkpointer(tmp_path) as job:
            future = job.save(3, state_of(3))
    finally:
        logging.setLogRecordFactory(plain)
    assert [(it.step, it.path) for it in caplog.records] == [("mine", future.result(0).path)]


def test_a_log_filter_that_raises_hides_no_outcome(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "shardkeep")
    monkeypatch.setattr(logging.getLogger("shardkeep"), "filters", [lambda record: 1 / 0])
    with shardkeep.Checkpointer(tmp_path) as job:
        assert job.save(1, state_of(1)).result(30).step == 1
        with faults.system_calls(faults.failing(faults.shard_sync)):
            job.save(2, state_of(2))
            with pytest.raises(shardkeep.StorageError):
                job.wait()


def test_the_profiler_shows_the_phases(tmp_path):
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with profile, shardkeep.Checkpointer(tmp_path) as job:
        job.save(1, state_of(1))
        job.resume(blank())
    names = {event.name for event in profile.events()}
    assert {f"shardkeep.save.{it}" for it in ("wait", "prepare", "walk", "copy")} <= names
    assert {f"shardkeep.restore.{it}" for it in ("choose", "match", "read", "apply")} <= names


@pytest.mark.parametrize("phase", ["writing its shard", "walking its state"])
def test_a_slow_rank_is_named_once_with_its_host_and_its_phase(monkeypatch, phase):
    class Slow:
        def __init__(self, rank):
            self.rank = rank

        def state_dict(self):
            time.sleep(2 * (self.rank == 1 and phase.startswith("walking")))
            return {}

        def load_state_dict(self, state):
            pass

    def job(rank, group):
        def through(verb, path, act):
            time.sleep(2 * (rank == 1 and path.endswith("-0.shard") and phase.startswith("writ")))
            return act()

        state = {"own": shardkeep.PerRank(torch.ones(9) * rank), "slow": Slow(rank)}
        store = Objects(objects, through)
        with shardkeep.Checkpointer("root", filesystem=store, process_group=group) as checkpointer:
            return [checkpointer.save(step, state).result().timings for step in (1, 2)]

    objects = {}
    monkeypatch.setattr(timings, "_SLOW_SECONDS", 1.2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = faults.in_threads(3, job)
    assert {it["slowest_rank"] for saves in results for it in saves} == {1}
    (message,) = [str(it.message) for it in caught]
    assert "step 1 waited for rank 1 (on " in message and phase in message


def test_a_rank_is_slow_only_beyond_what_its_share_and_noise_explain():
    usual = RankStats(1000, 0.1, 1, 10)
    assert timings.straggler([usual]) is None
    assert timings.straggler([usual, usual._replace(writing=15)]) is None
    assert timings.straggler([usual, usual, RankStats(5000, 0.1, 5, 50)]) is None
    assert timings.straggler([RankStats(9, 0, 0, 0.01), RankStats(9, 0, 0, 1)]) is None
    slow = [usual._replace(writing=35), usual, usual, usual, usual._replace(copying=40)]
    assert timings.straggler(slow) == ([4, 0], "copying its state", 40, 1)
