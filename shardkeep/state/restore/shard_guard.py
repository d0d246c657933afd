"""Catches loading code that destroys the saved value of a sharded tensor before it has used it.

A sharded tensor is filled in place, because a second copy of a model may not fit on the device. So
for loading code, `self.counts` and `state["counts"]` are one tensor, and `self.counts.zero_()`
wipes both. The guard sees each operator that the code runs, and enforces three conditions:

- The tensor is not changed until it has been the destination of a `copy_`, which loads it.
- Once it has been changed, it is not the input of another operator.
- Until it is loaded, no result that the code keeps comes from two separate reads of it. In
  `self.counts + state["counts"]`, one of the two was meant to give the value before the restore.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardkeep.common import records, tensor_bytes, torch_private
from shardkeep.state import shards

_CHUNK_BYTES = 64 << 20

Filled = tuple[str, Any]
"""The path of a sharded tensor that is filled in place, and the tensor or one of its views."""


@dataclass(eq=False)
class _Shard:
    path: str
    memory: torch.Tensor
    is_loaded: bool = False
    """Whether it has been the destination of a `copy_`."""
    is_changed: bool = False
    """Whether it no longer has the saved value."""


def call_guarded(load: Callable[[Any], object], filled: Sequence[Filled], state: Any) -> None:
    """Call `load(state)`. The error comes after that, because the call may run collectives."""
    with _Guard(filled) as guard:
        load(state)
    if guard.lost is not None:
        raise RuntimeError(
            f"It changed {guard.lost} before it had finished with the saved value, which is lost. "
            "A sharded tensor is filled in place, so the saved tensor is the live one. Load it "
            "with `copy_` before any other change, or clone the saved tensor first."
        )
    if (path := guard.combined or next(iter(guard.combinations.values()), None)) is not None:
        raise RuntimeError(
            f"It combined {path} with itself. A sharded tensor is filled in place, so the saved "
            "tensor is the live one, and the earlier value is gone. Load it with `copy_`; to use "
            "the saved value twice, clone it first."
        )


class _Guard(torch_private.TorchDispatchMode):
    def __init__(self, filled: Sequence[Filled]) -> None:
        super().__init__()
        self.lost: str | None = None
        """The path of a tensor whose saved value has been lost."""
        self.combinations: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        """For each living storage that was computed from two reads of a tensor, its path."""
        self.combined: str | None = None
        """The path of a tensor from which such a result has changed a guarded one."""
        self._reads: WeakKeyDictionary[Any, dict[_Shard, int]] = WeakKeyDictionary()
        """For each storage, the reads of guarded tensors that it was computed from, by number."""
        self._numbers = itertools.count()
        self._by_storage: dict[int, list[_Shard]] = defaultdict(list)
        for path, tensor in filled:
            for memory in _memories([tensor]):
                self._by_storage[torch_private.storage_id(memory)].append(_Shard(path, memory))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        written, read = torch_private.written_and_read(func, args, kwargs)
        targets, inputs = self._shards_in(written), self._shards_in(read)
        is_copy = func is torch.ops.aten.copy_.default
        if is_copy and targets and _is_same_memory(args[0], args[1]):
            result = args[0]  # The usual case, in which there is nothing to do.
        else:
            # A write may change nothing, as in the step with a zero learning rate by which torch's
            # `set_state_dict` initializes an optimizer.
            before = [_checksums(shard) for shard in targets]
            result = func(*args, **kwargs)
            for shard, checksums in zip(targets, before, strict=True):
                shard.is_changed |= _checksums(shard) != checksums
            combined = self._trace(func, read, [result, *written], replaces=is_copy)
            if combined and any(shard.is_changed for shard in targets):
                self.combined = combined
        for shard in targets:
            shard.is_loaded |= is_copy
            if shard.is_changed and not shard.is_loaded:
                self.lost = shard.path
        for shard in inputs:
            if shard.is_changed:
                self.lost = shard.path
        return result

    def _trace(
        self, func: Any, read: list[Any], results: list[Any], *, replaces: bool
    ) -> str | None:
        """Record which reads the results come from. Returns the path of a tensor read twice."""
        if func.__name__.startswith("new_") or "_like" in func.__name__:  # These read no values.
            return None
        unguarded = (it for it in _memories(_flattened(results)) if not self._shards_in([it]))
        outputs = [it.untyped_storage() for it in unguarded]
        inputs = [it.untyped_storage() for it in _memories(read)] + ([] if replaces else outputs)
        reads = [(it, next(self._numbers)) for it in self._shards_in(read) if not it.is_loaded]
        reads += (item for it in inputs for item in self._reads.get(it, {}).items())
        first: dict[_Shard, int] = {}
        twice = [it.path for it, number in reads if first.setdefault(it, number) != number]
        path = next(iter(twice or filter(None, map(self.combinations.get, inputs))), None)
        for storage in outputs:
            self._reads[storage] = first
            self.combinations.pop(storage, None)
            self.combinations.update({storage: path} if path else {})
        return path

    def _shards_in(self, values: Iterable[Any]) -> list[_Shard]:
        """The guarded shards that share memory with any of the values."""
        return [
            shard
            for memory in _memories(values)
            for shard in self._by_storage.get(torch_private.storage_id(memory), ())
            if memory.data_ptr() < shards.end_address(shard.memory)
            and shard.memory.data_ptr() < shards.end_address(memory)
        ]


def _flattened(values: list[Any]) -> list[Any]:
    return [it for value in values for it in (value if type(value) in (list, tuple) else [value])]


def _memories(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The dense tensors that hold this rank's elements of the values."""
    for value in values:
        local = shards.local_part(value)
        if not isinstance(local, torch.Tensor):
            continue
        if hasattr(local, "__tensor_flatten__"):
            names, _ = local.__tensor_flatten__()
            yield from _memories(getattr(local, name) for name in names)
        elif torch_private.overrides_dispatch(type(local)) or local.is_nested:
            continue
        elif local.layout is torch.strided and local.numel():
            yield local


def _is_same_memory(one: Any, two: Any) -> bool:
    def layout(value: Any) -> list[Any]:
        return [
            (it.data_ptr(), it.dtype, it.shape, it.stride(), it.is_conj(), it.is_neg())
            for it in _memories([value])
        ]

    return layout(one) == layout(two)


def _checksums(shard: _Shard) -> list[int]:
    chunks = tensor_bytes.as_bytes(shard.memory.detach()).split(_CHUNK_BYTES)
    return [records.checksum(tensor_bytes.to_bytes(chunk)) for chunk in chunks]
