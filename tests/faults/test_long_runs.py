"""A job that saves thousands of times stays as it was after the first few."""

import collections
import gc
import math
import os
import sys
import threading
from unittest import mock

import pytest
import torch.distributed as dist

import shardkeep
from harness import needs
from shardkeep.coordinator import job_log_writer
from tests.support import faults


def holdings():
    gc.collect()
    return {
        "threads": threading.active_count(),
        "descriptors": needs.module("psutil").Process().num_fds(),
        "keys": dist.group.WORLD.get_group_store().num_keys(),
        "blocks": sys.getallocatedblocks(),
        "bytes": needs.module("psutil").Process().memory_info().rss,
    }


@pytest.mark.skipif(os.name != "posix", reason="counts descriptors")
@pytest.mark.slow
def test_2000_saves_leak_nothing_and_the_last_costs_what_the_first_did(ranks, tmp_path):
    def job(rank):
        calls = collections.Counter()

        def count(name, path, act):
            calls[name] += 1
            return None if name == "fsync" else act()

        def measure(step):
            checkpointer.wait()
            dist.barrier()
            calls.clear()
            with faults.system_calls(count):
                checkpointer.save(step, faults.state_of(step), metrics={"loss": 1 / step})
                checkpointer.wait()
            dist.barrier()
            held = holdings()
            dist.barrier()
            # Which rank makes a folder is a race.
            return held, {n: calls[n] for n in ("pwrite", "replace", "unlink", "scandir", "stat")}

        marks = []
        with (
            # The job's log fills up before the first measurement, and is not written during one.
            mock.patch.multiple(job_log_writer, _MOST_SAVES=20, _SECONDS_BETWEEN_WRITES=math.inf),
            shardkeep.Checkpointer(
                tmp_path, keep_last=2, keep_best=("loss", "min", 2)
            ) as checkpointer,
        ):
            for steps in (range(1, 100), range(101, 2000)):
                with faults.system_calls(count):
                    for step in steps:
                        checkpointer.save(step, faults.state_of(step), metrics={"loss": 1 / step})
                    checkpointer.wait()
                marks.append(measure(steps.stop))
        return marks

    by_rank = ranks.run(2, job)
    # The rank that wins the race also looks at the parent's mode, so only the sum is fixed.
    assert sum(late.pop("stat") - early.pop("stat") for (_, early), (_, late) in by_rank) == 0
    for (early, early_calls), (late, late_calls) in by_rank:
        assert late_calls == early_calls
        assert all(late[name] <= early[name] for name in ("threads", "descriptors", "keys"))
        assert late["blocks"] - early["blocks"] < 950  # Less than one for every two saves.
        assert late["bytes"] - early["bytes"] < 16 << 20
    assert faults.steps_in(tmp_path) == [1999, 2000]
    assert len(faults.attempts_in(tmp_path)) == 2


def test_saves_to_a_fixed_path_leave_no_claims_keys_or_threads_behind(ranks, tmp_path):
    def job(rank):
        marks = []
        for _ in range(2):
            for step in range(10):
                shardkeep.save(faults.state_of(step), tmp_path, step=step)
            dist.barrier()
            marks.append(holdings())
            dist.barrier()
        return marks

    for early, late in ranks.run(2, job):
        assert (late["threads"], late["keys"]) == (early["threads"], early["keys"])
        # The Store's host closes its end of a connection a moment after the client has.
        assert late["descriptors"] <= early["descriptors"] + 2
    assert len(os.listdir(tmp_path / "writers")) == 1
