"""Neither the manifest nor an index is read from the storage by every rank."""

import collections

import pytest
import torch

import shardkeep
from shardkeep.restoring import shared_reads
from tests.support import faults
from tests.support.faults import Objects

WHOLE = torch.arange(48 * 48.0).view(48, 48)


@pytest.fixture(autouse=True)
def small_reads_are_shared(monkeypatch):
    monkeypatch.setattr(shared_reads, "LEAST_BYTES", 0)


def state(rank, size, dimension, values):
    piece = (WHOLE * values).chunk(size, dimension)[rank].clone()
    offset = [rank * piece.shape[dimension] * (d == dimension) for d in range(2)]
    copies = {f"copy{n}": torch.full([5000], n * values) for n in range(12)}
    notes = {f"note{n}": "x" * 3000 * values for n in range(12)}
    return {"cut": shardkeep.Sharded(piece, WHOLE.shape, offset), **copies, **notes}


def saved(objects, step=1):
    def save(rank, group):
        with shardkeep.Checkpointer(
            "root", filesystem=Objects(objects), process_group=group
        ) as job:
            job.resume(state(rank, 6, 0, 0))
            return job.save(step, state(rank, 6, 0, 1)).result()

    folder = faults.in_threads(6, save)[0].path
    return [max(key for key in objects if f"{folder}/rank-{r:05d}" in key) for r in range(6)]


def restore_on(size, dimension, store, **options):
    def restore(rank, group):
        live, expected = state(rank, size, dimension, 0), state(rank, size, dimension, 1)
        step = shardkeep.restore(
            "root", live, filesystem=store, process_group=group, **options
        ).step
        assert torch.equal(live.pop("cut").local, expected.pop("cut").local)
        for key, value in expected.items():
            assert torch.equal(live[key], value) if "copy" in key else live[key] == value
        return step

    return faults.in_threads(size, restore)


@pytest.mark.parametrize("rename", [None, lambda path: path])
@pytest.mark.parametrize(("size", "dimension"), [(6, 0), (4, 0), (8, 1)])
def test_replicas_and_other_layouts_read_each_index_once(size, dimension, rename):
    objects, reads = {}, collections.Counter()
    indexes = saved(objects)
    store = Objects(objects, lambda verb, path, act: reads.update([(verb, path)]) or act())
    restore_on(size, dimension, store, rename=rename)
    # That of rank 0 is read for the plain values, and again with the others.
    assert [reads["get", index] for index in indexes] == [2, 1, 1, 1, 1, 1]
    assert [n for (verb, path), n in reads.items() if verb == "get" and "manifest" in path] == [1]


@pytest.mark.filterwarnings("ignore:Fell back")
def test_a_damaged_index_that_would_be_shared_sends_all_ranks_to_the_older_step():
    objects = {}
    saved(objects)
    index = saved(objects, step=2)[3]
    objects[index] = bytes(len(objects[index]))
    assert restore_on(4, 0, Objects(objects)) == [1] * 4
