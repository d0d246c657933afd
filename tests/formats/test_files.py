"""How the bytes of another tool's files are requested, and checked."""

import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from shardkeep.formats import slabs
from shardkeep.formats.files import File
from shardkeep.shard_io.storage.paths import locate
from tests.support.faults import Objects

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def uploaded(tool, state, folder):
    """The objects of a store that has the state under "saved"."""
    if tool == "torch":
        torch.save(state, folder / "saved")
    else:
        dcp.save(state, checkpoint_id=folder / "saved", no_dist=True)
    files = (it for it in folder.rglob("*") if it.is_file())
    return {it.relative_to(folder).as_posix(): it.read_bytes() for it in files}


def tensors(count, size):
    return {f"w{number}": torch.rand(size) for number in range(count)}


@pytest.mark.parametrize(
    ("tool", "count", "size", "most"),
    [("torch", 100, 20_000, 20), ("DCP", 100, 20_000, 20), ("DCP", 20, 100_000, 32)],
)
def test_neighbouring_headers_share_a_request(tmp_path, tool, count, size, most):
    state, verbs = tensors(count, size), []
    objects = uploaded(tool, state, tmp_path)
    store = Objects(objects, lambda verb, _, act: verbs.append(verb) or act())
    torch.testing.assert_close(shardkeep.load("saved", filesystem=store), state, rtol=0, atol=0)
    assert verbs.count("get") <= most


def test_an_export_reads_the_headers_for_several_slabs_at_once(tmp_path, monkeypatch):
    class Meeting(Objects):
        def cat_file(self, path, start=0, end=None, **_):
            """The first read of a header in the file's middle waits for a second one."""
            if 1 << 20 < start < 6 << 20 and end - start < 1 << 17 and not met.is_set():
                waiting.append(start)
                if len(waiting) == 2:
                    met.set()
                assert met.wait(30)
            return super().cat_file(path, start, end)

    monkeypatch.setattr(slabs, "SLAB_BYTES", 1 << 20)
    state, met, waiting = tensors(7, 1 << 18), threading.Event(), []
    store = Meeting(uploaded("torch", state, tmp_path))
    shardkeep.export("saved", f"file://{tmp_path}/out.pt", filesystem=store)
    assert met.is_set()
    torch.testing.assert_close(torch.load(tmp_path / "out.pt"), state, rtol=0, atol=0)


def test_a_crc_is_checked_although_some_bytes_are_read_twice(tmp_path):
    """As in an export to bfloat16, which reads a slab again if it has an infinity."""
    (tmp_path / "file").write_bytes(bytes(6 << 12))
    file = File(location := locate(tmp_path / "file"), location.stat())
    extent = file.extent(0, file.size, crc=1)
    for first, count in ((1, 5), (1, 3), (0, 1)):
        file.read_blocks(memoryview(bytearray(count << 12)), first << 12)
    assert extent.damaged
