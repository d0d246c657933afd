"""What a restore makes of other tools' files: their CRCs under sharding, and their step."""

import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from tests.support import faults, reads

WHOLE = torch.arange(3000 * 1001, dtype=torch.int32).view(3000, 1001)


def restore_rows(path, size, rows=3000, names="w"):
    def job(rank, group):
        start, stop = (rows * it // size for it in (rank, rank + 1))
        local = torch.zeros_like(WHOLE[start:stop])
        state = {it: shardkeep.Sharded(local.clone(), (rows, 1001), (start, 0)) for it in names}
        local = state["w"].local
        result = faults.outcome(shardkeep.restore, path, state, process_group=group)
        return result if isinstance(result, Exception) else torch.equal(local, WHOLE[start:stop])

    return faults.in_threads(size, job)


@pytest.mark.parametrize("at", [100, 4_004_100, 6_006_000, 12_011_900])
@pytest.mark.parametrize(("size", "rows"), [(2, 3000), (3, 3000), (7, 3000), (1, 1000), (3, 2000)])
def test_a_flipped_bit_is_found_though_no_rank_reads_the_whole_storage(tmp_path, size, rows, at):
    torch.save({"w": WHOLE[:rows]}, path := tmp_path / "a.pt")
    assert restore_rows(path, size, rows) == [True] * size
    faults.flip(path, path.read_bytes().index(WHOLE[0].numpy().tobytes()) + at)
    assert zipfile.ZipFile(path).testzip()
    for error in restore_rows(path, size, rows):
        assert isinstance(error, shardkeep.CorruptCheckpointError)
        assert "the CRC is wrong for w." in str(error)


def test_the_ranks_read_nothing_twice_to_check_it(tmp_path, monkeypatch):
    sizes = reads.counted(monkeypatch)
    torch.save({name: WHOLE.clone() for name in "uvw"}, tmp_path / "a.pt")
    assert restore_rows(tmp_path / "a.pt", 3, names="uvw") == [True] * 3
    assert 3 * WHOLE.nbytes < sum(sizes) < 3.05 * WHOLE.nbytes


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("save", [torch.save, lambda it, path: dcp.save(it, checkpoint_id=path)])
@pytest.mark.parametrize(
    ("stored", "step"),
    [
        ({"step": 9000}, 9000),
        ({"global_step": 7, "epoch": 1}, 7),
        ({"train_state": {"step": 12}}, 12),
        ({"epoch": 3}, None),
        ({"step": 1, "global_step": 2}, None),
        ({"step": "last"}, None),
    ],
)
def test_the_step_is_the_stored_one_and_is_never_made_up(tmp_path, save, stored, step):
    save({"w": torch.ones(2), **stored}, tmp_path / "old")
    assert shardkeep.restore(tmp_path / "old", {"w": torch.zeros(2)}).step == step
