"""64-bit fingerprints of every byte of a value or tensor, computed where the tensor lives."""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import xxhash

from shardkeep import boxes, tensor_bytes
from shardkeep.schema import Encoded, Items, Part

_SLAB_BYTES = 16 << 20
_SMALL_BYTES = 1 << 15
_SCRATCH_BYTES = 1 << 20
_MASK = (1 << 64) - 1
# SplitMix64's constants, as the signed integers that torch has.
_GAMMA, _FIRST, _SECOND = (
    n - (1 << 64) for n in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def of_items(items: Items) -> list[int]:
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
        elif part.is_cpu:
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
        value.read_into(stretch := scratch[: value.nbytes - start], start)
        state.update(stretch)
    return state.intdigest()


def _on_host(tensor: torch.Tensor) -> int:
    state = xxhash.xxh3_64()
    for slab in _slabs(tensor):
        state.update(_memory_at(slab.data_ptr(), slab.nbytes))
    return state.intdigest()


def on_device(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Mix each 64-bit word with its position, and add the results up.

    The mix is a bijection, so a change in one word always shows. Small tensors share kernels,
    scratch memory is a few slabs, and the host waits once.
    """
    padding = torch.zeros(8, dtype=torch.uint8, device=tensors[0].device)
    owners: list[int] = []
    sums: list[torch.Tensor] = []
    batch: list[torch.Tensor] = []
    segments: list[tuple[int, int, int]] = []
    words = 0
    for i, tensor in enumerate(tensors):
        position = 0
        for slab in _slabs(tensor) if tensor.numel() else ():
            length = -(-len(slab) // 8)
            batch += [slab, padding[: -len(slab) % 8]]
            segments.append((length, position - words, words + length - 1))
            owners.append(i)
            position, words = position + length, words + length
            if words * 8 >= _SLAB_BYTES:
                sums.append(_mix_and_sum(batch, segments))
                batch, segments, words = [], [], 0
    if batch:
        sums.append(_mix_and_sum(batch, segments))
    totals = [0] * len(tensors)
    for i, number in zip(owners, torch.cat(sums).tolist() if sums else (), strict=True):
        totals[i] = (totals[i] + number) & _MASK
    return totals


def _mix_and_sum(batch: list[torch.Tensor], segments: list[tuple[int, int, int]]) -> torch.Tensor:
    x = torch.cat(batch).view(torch.int64)
    lengths, shifts, lasts = torch.tensor(segments).to(x.device, non_blocking=True).unbind(1)
    positions = torch.arange(1, len(x) + 1, device=x.device)
    positions += shifts.repeat_interleave(lengths, output_size=len(x))
    x += positions.mul_(_GAMMA)
    for shift, factor in ((30, _FIRST), (27, _SECOND), (31, 1)):
        x ^= (x >> shift).bitwise_and_(_MASK >> shift)
        x *= factor
    ends = x.cumsum(0)[lasts]
    return torch.diff(ends, prepend=ends.new_zeros(1))
