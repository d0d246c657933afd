"""The stream that a rank writes, against one that is put together byte by byte."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardkeep.common import devices
from shardkeep.common.schema import WriteBatch
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.write import arrangement, copy_chunks
from shardkeep.shard_io.write.arrangement import Bundle, Group
from shardkeep.shard_io.write.pool import Slots

LEAVES = st.lists(
    st.tuples(st.sampled_from(["flat", "strided", "two boxes", "value"]), st.integers(1, 9000)),
    max_size=12,
)


def items_of(leaves):
    """The items, and the bytes of each."""
    parts, raw, addresses = [], [], []
    for kind, size in leaves:
        data = torch.randint(1, 256, (2 * size,), dtype=torch.uint8)
        view = data[::2] if kind == "strided" else data[:size]
        raw.append(view.numpy().tobytes())
        ways = {"value": [raw[-1]], "two boxes": [view[: size // 2], view[size // 2 :]]}
        parts.append(ways.get(kind, [view]))
        addresses.append(view.data_ptr() if kind == "flat" else 0)
    columns = (range(len(leaves)), [size for _, size in leaves], addresses)
    return WriteBatch(
        *(np.array(c, dtype=np.int64) for c in columns), [], set(), parts.__getitem__
    ), raw


@settings(max_examples=150)
@given(
    LEAVES, st.integers(0, 12), st.sampled_from([1, 2, 3, 9, 40]), st.booleans(), st.integers(1, 3)
)
def test_each_item_lies_at_its_extent_with_zeros_between(
    leaves, bundled, slot_count, is_queued, section_count
):
    items, raw = items_of(leaves)
    sections = np.arange(len(leaves), dtype=np.int8) % section_count
    order = arrangement.small_first(items.sizes, sections, 4096)
    groups = [Group(order[:bundled], Bundle(())), Group(order[bundled:])]
    arranged = arrangement.arrange(items, sections, groups, 8192)
    slots = Slots(Buffer(4096 * slot_count), 4096)
    slots.buffer.tensor.fill_(255)
    queued_on = ["a stream"] * is_queued
    with mock.patch.object(devices, "Marker"):
        chunks = copy_chunks.chunks(items, arranged.regions, slots, queued_on, lambda: None)
        stream = b"".join(bytes(chunk) for chunk in chunks)

    expected, end = bytearray(len(stream)), 0
    for node, offset, size in zip(*arranged.extents, strict=True):
        assert offset >= end and offset % 16 == 0
        expected[offset : (end := offset + size)] = raw[node]
    assert sorted(arranged.extents[0]) == list(range(len(leaves)))
    assert stream == expected and arranged.regions[0].size % 8192 == 0
    assert [at % 8192 for at in arranged.section_offsets] == [0] * max(0, len(set(sections)) - 1)


@pytest.mark.parametrize("slot_count", [1, 7, 64])
def test_a_chunk_is_yielded_only_when_its_copies_have_arrived(monkeypatch, slot_count):
    class Marker:
        def __init__(self, streams):
            self.stop = copied[-1]

        def wait(self):
            arrived.append(self.stop)

    def copy(items, region, start, stop, buffer, slot, deferred):
        assert slot // 8192 == (slot + stop - start - 1) // 8192
        copied.append(stop)

    def wait_for_slot():
        assert yielded == copied[-1]  # The writer cannot free a slot that it was never given.

    copied, arrived, yielded = [], [0], 0
    monkeypatch.setattr(devices, "Marker", Marker)
    monkeypatch.setattr(copy_chunks, "_copy", copy)
    monkeypatch.setattr(copy_chunks, "_BATCH_BYTES", 8192)
    items, _ = items_of([("flat", 9008)] * 12)
    arranged = arrangement.arrange(items, np.zeros(12, np.int8), [Group(np.arange(12))], 4096)
    slots = Slots(Buffer(4096 * slot_count), 4096)
    for chunk in copy_chunks.chunks(items, arranged.regions, slots, ["a stream"], wait_for_slot):
        assert len(chunk) == min(4096, 12 * 9008 - yielded)
        assert (yielded := yielded + len(chunk)) <= arrived[-1]
    assert yielded == 12 * 9008
