"""Other tools' files are read from the page cache as far as it has them."""

import itertools
import threading
import time

import pytest
import safetensors.torch
import torch

import shardkeep
from shardkeep.formats.files import File
from shardkeep.shard_io.read import ranges
from shardkeep.shard_io.storage.local import LocalPath
from tests.formats.samples import assert_same, bits, flip

pytestmark = pytest.mark.host

STATE = {"odd": torch.randn(7), "long": torch.randn(2_500_003), "short": torch.randn(100_001)}


@pytest.fixture(params=["a.pt", "a.safetensors"])
def file(request, tmp_path):
    save = torch.save if request.param == "a.pt" else safetensors.torch.save_file
    save(STATE, tmp_path / request.param)
    return tmp_path / request.param


def restored(file):
    state = {name: torch.zeros_like(it) for name, it in STATE.items()}
    shardkeep.restore(file, state)
    return state


def evict_after(monkeypatch, hits):
    """A miss leaves part of the buffer overwritten, as a short read does."""
    calls = itertools.count()

    def read_cached(self, buffer, offset):
        if next(calls) < hits:
            return self.read_into(buffer, offset) == len(buffer)
        buffer[:100] = bytes(100)
        return False

    monkeypatch.setattr(LocalPath, "read_cached", read_cached)


def test_a_cached_file_is_not_read_from_the_disk_except_by_verify(file, monkeypatch):
    sizes, hits, read_into, read_cached = [], [], LocalPath._read_into, LocalPath.read_cached
    monkeypatch.setattr(
        LocalPath, "_read_into", lambda *it: sizes.append(len(it[1])) or read_into(*it)
    )
    monkeypatch.setattr(
        LocalPath, "read_cached", lambda *it: hits.append(hit := read_cached(*it)) or hit
    )
    assert_same(restored(file), STATE)
    assert hits
    if not all(hits):
        pytest.skip("the system has evicted the file, or cannot read from its cache alone")
    assert sum(sizes) < 1 << 20
    shardkeep.verify(file)
    assert sum(sizes) > STATE["long"].nbytes


@pytest.mark.parametrize("hits", [0, 1, 2, 5, 100])
def test_a_file_that_is_partly_cached_is_read_exactly(file, monkeypatch, hits):
    evict_after(monkeypatch, hits)
    assert_same(restored(file), STATE)


@pytest.mark.parametrize("hits", [0, 1, 2, 5, 100])
@pytest.mark.parametrize("at", [0, 1_200_000, 2_499_990])
def test_the_crc_is_checked_whichever_way_the_bytes_came(tmp_path, monkeypatch, hits, at):
    torch.save(STATE, file := tmp_path / "a.pt")
    flip(file, bits(STATE["long"][at : at + 8]).numpy().tobytes())
    evict_after(monkeypatch, hits)
    with pytest.raises(shardkeep.CorruptCheckpointError, match="CRC is wrong for long"):
        shardkeep.load(file)


def test_no_thread_writes_to_a_target_once_the_call_has_failed(file, monkeypatch):
    """The caller is interrupted while the tensor is being filled."""
    began, running, tensor_spans = threading.Event(), [], ranges.tensor_spans

    def slow(self, span):
        running.append(span)
        began.set()
        time.sleep(0.2)
        running.remove(span)
        return []

    def failing(*arguments):
        yield from tensor_spans(*arguments)
        assert began.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(File, "fill_from_cache", slow)
    monkeypatch.setattr(ranges, "tensor_spans", failing)
    with shardkeep.open(file) as opened:
        with pytest.raises(KeyboardInterrupt):
            opened["long"][...]
        assert not running
