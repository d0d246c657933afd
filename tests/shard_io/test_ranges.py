import pytest
import torch

from shardkeep.common.deadline import Deadline
from shardkeep.shard_io.read import ranges


class Stream:
    block_size = 64

    def __init__(self, tensor):
        self.data = tensor.numpy().tobytes()
        self.size = len(self.data)
        self.requests = []

    def read_blocks(self, buffer, offset):
        assert offset % 64 == 0
        self.requests.append(len(buffer))
        buffer[:] = self.data[offset : offset + len(buffer)]

    def check_blocks(self, buffer, offset):
        assert offset % 64 == 0 and buffer == self.data[offset : offset + len(buffer)]


@pytest.fixture
def read(monkeypatch):
    monkeypatch.setattr(ranges, "WINDOW_BYTES", 1024)
    reader = ranges.RangeReader(Deadline(), on_disk=True)

    def read(stream, views, dtype=torch.float32):
        targets = [torch.zeros(view.shape, dtype=dtype) for view in views]
        spans = [
            (stream, ranges.tensor_spans(4 * v.storage_offset(), v.dtype, v.stride(), target))
            for v, target in zip(views, targets, strict=True)
        ]
        reader.read(spans, "reading")
        assert all(torch.equal(t, v.to(dtype)) for t, v in zip(targets, views, strict=True))

    yield read
    reader.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_box_arrives_in_requests_of_bounded_size(read, dtype):
    stored = torch.randn(9, 7, 401)
    stream = Stream(stored)
    read(stream, [stored, stored[2:5], stored[:, 3:, 5:390], stored[..., 400], stored.mT], dtype)
    assert max(stream.requests) <= 2 * 1024 + 2 * 64  # A window, and one span's overhang.


def test_neighbours_share_a_request(read):
    stored = torch.randn(64, 4)
    stream = Stream(stored)
    read(stream, list(stored))
    assert stream.requests == [1024]


def test_what_is_not_wanted_is_not_read(read):
    stored = torch.randn(8, 4096)
    stream = Stream(stored)
    read(stream, [stored[:, 16:48]])
    assert sum(stream.requests) == 8 * 32 * 4
