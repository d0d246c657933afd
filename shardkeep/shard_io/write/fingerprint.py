"""64-bit fingerprints of every byte of a value or tensor, computed where the tensor lives."""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import xxhash

from shardkeep.common import boxes, tensor_bytes
from shardkeep.common.schema import Encoded, Part, WriteBatch
from shardkeep.shard_io.write import device_fingerprint

_SLAB_BYTES = 16 << 20
_SMALL_BYTES = 1 << 15
_SCRATCH_BYTES = 1 << 20


def of_items(items: WriteBatch) -> list[int]:
    """One number for each item: the same that `fingerprints` gives for its parts."""
    addresses, sizes = items.addresses.tolist(), items.sizes.tolist()
    others = iter(
        fingerprints([items.parts(at) for at, known in enumerate(addresses) if not known])
    )
    return [
        xxhash.xxh3_64_intdigest(_memory_at(address, size)) if address else next(others)
        for address, size in zip(addresses, sizes, strict=True)
    ]


def _memory_at(address: int, size: int) -> bytes | memoryview:
    """Not through NumPy, after which the caller's tensor could never be resized."""
    if size <= _SMALL_BYTES:
        return ctypes.string_at(address, size)
    return memoryview((ctypes.c_char * size).from_address(address))


def fingerprints(leaves: Sequence[Sequence[Part]]) -> list[int]:
    """One number for each list of parts. It depends on logical values, not on strides."""
    parts = [part for leaf in leaves for part in leaf]
    numbers = [0] * len(parts)
    on_devices: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for i, part in enumerate(parts):
        if isinstance(part, bytes):
            numbers[i] = xxhash.xxh3_64_intdigest(part)
        elif not isinstance(part, torch.Tensor):
            numbers[i] = _of_encoded(part)
        elif not part.is_cuda:
            numbers[i] = _on_host(part)
        else:
            on_devices[part.device][i] = part
    for tensors in on_devices.values():
        for i, number in zip(tensors, on_device(list(tensors.values())), strict=True):
            numbers[i] = number
    found = iter(numbers)
    return [_combine([next(found) for _ in leaf]) for leaf in leaves]


def _combine(numbers: list[int]) -> int:
    if len(numbers) == 1:
        return numbers[0]
    return xxhash.xxh3_64_intdigest(struct.pack(f"<{len(numbers)}Q", *numbers))


def _slabs(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The logical value in order, as byte tensors of a bounded size."""
    step = _SLAB_BYTES // tensor.element_size()
    count = tensor.numel()
    if count <= step:
        yield tensor_bytes.as_bytes(tensor)
        return
    source = tensor.view(-1) if tensor.is_contiguous() else tensor
    for start in range(0, count, step):
        found = boxes.flat_range(tuple(source.shape), start, min(count, start + step))
        parts = [tensor_bytes.as_bytes(source[boxes.slices(box)]) for box in found]
        yield parts[0] if len(parts) == 1 else torch.cat(parts)


def _of_encoded(value: Encoded) -> int:
    state, scratch = xxhash.xxh3_64(), memoryview(bytearray(min(value.nbytes, _SCRATCH_BYTES)))
    for start in range(0, value.nbytes, len(scratch)):
        value.read_into(segment := scratch[: value.nbytes - start], start)
        state.update(segment)
    return state.intdigest()


def _on_host(tensor: torch.Tensor) -> int:
    state = xxhash.xxh3_64()
    for slab in map(torch.Tensor.cpu, _slabs(tensor)):
        state.update(_memory_at(slab.data_ptr(), slab.nbytes))
    return state.intdigest()


def on_device(tensors: Sequence[torch.Tensor]) -> list[int]:
    sizes = [tensor.nbytes for tensor in tensors]
    return device_fingerprint.fingerprints(list(map(_slabs, tensors)), sizes, tensors[0].device)
