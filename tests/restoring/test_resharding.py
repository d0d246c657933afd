"""`reshard=` beside `skip=`, and beside a checkpoint that is known to be damaged."""

from pathlib import Path

import pytest

import shardkeep
from tests.support import faults


@pytest.fixture
def saved(tmp_path):
    def save(rank, group):
        state = {"data": shardkeep.PerRank({"seen": rank, "rate": 1})}
        return shardkeep.save(state, tmp_path, process_group=group)

    return faults.in_threads(2, save)[0]


def test_skipping_a_part_of_what_reshard_gives_is_refused(saved):
    data = shardkeep.PerRank({"seen": 0, "rate": 5}, reshard=lambda by_rank, *_: by_rank[1])
    with pytest.raises(shardkeep.UsageError, match="names a part of data"):
        shardkeep.restore(saved, {"data": data}, skip=["data/rate"])
    assert data.value == {"seen": 0, "rate": 5}


def test_state_that_is_reset_is_not_read_and_so_clears_no_mark_of_damage(saved):
    faults.flip(Path(saved, "rank-00001-0.shard"), 0)
    assert isinstance(faults.outcome(shardkeep.verify, saved), shardkeep.CorruptCheckpointError)
    with pytest.warns(shardkeep.CheckpointWarning, match="has been found damaged"):
        restored = shardkeep.restore(saved, {"data": shardkeep.PerRank({}, reshard="reset")})
    assert restored.marks == {"damaged"}
