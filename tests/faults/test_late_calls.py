"""Storage calls that return after their deadline, when the call that made them has ended."""

import threading

import pytest

import shardkeep
from tests.support import faults
from tests.support.faults import Objects, blank, which


def join_stragglers():
    for thread in threading.enumerate():
        if thread.name.startswith("shardkeep-"):
            thread.join(60)


def test_a_read_that_returns_late_leaves_the_live_weights_alone():
    def through(verb, path, act):
        return gate(verb, path, act)

    def weights_are_read(verb, path):
        # The first read of the data is for the plain values, and the second for the tensors.
        return verb == "get" and path.endswith("-0.shard") and next(reads)

    objects, state = {}, blank()
    faults.run_job("run", [1], filesystem=Objects(objects))
    reads, gate = iter([False, *[True] * 9]), faults.Gate(weights_are_read)
    with shardkeep.Checkpointer("run", timeout=1, filesystem=Objects(objects, through)) as job:
        with pytest.raises(shardkeep.StorageError, match="No progress"):
            job.resume(state)
        job.resume(state)
        assert which(state) == (1, 1)
    state["weights"] += 1
    trained = state["weights"].tolist()
    gate.opened.set()
    join_stragglers()
    assert state["weights"].tolist() == trained
