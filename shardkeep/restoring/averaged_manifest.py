"""Matches the manifests of an average's sources: which tensors are averaged, and with which."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardkeep.common.schema import (
    DIFFERS,
    NUMPY,
    PER_RANK,
    TENSOR,
    THINNED,
    Entry,
    Manifest,
    Source,
)
from shardkeep.errors import StateMismatchError, UnsupportedStateError, UsageError, some, warn
from shardkeep.formats.selection import Selection, is_atomic
from shardkeep.restoring.renaming import Rule
from shardkeep.restoring.sources import RenamedSource
from shardkeep.state.manifest_tree import ManifestTree

_AVERAGED_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex")
_QUANTIZED_DTYPES = ("float8", "float4")
"""Both are the beginnings of names. A quantized float means nothing without its scale."""
_REMEDY = "Nothing was changed. Leave those out with `only=` or `rename=`."


class StoredCopy(NamedTuple):
    """Where one source stores a tensor."""

    entry: int
    rank: int | None
    """The rank whose copy is read. None stands for the rank that the reader asks for."""


Inputs = dict[int, tuple[StoredCopy, ...]]
"""For each entry of the last source that is averaged, that tensor in every source."""


class _TensorName(NamedTuple):
    """Tensors of different sources are averaged with each other if they have the same name."""

    path: tuple[str, ...]
    ranks: int
    """If ranks saved tensors of their own at this path, the bit mask of those. Otherwise 0."""

    def __str__(self) -> str:
        path = "/".join(self.path)
        return f"{path} (of {self.ranks.bit_count()} ranks)" if self.ranks else path


class _Tensors(NamedTuple):
    """The tensors of one source that are to be averaged, as indexes into its manifest."""

    source: Source
    indexes: Mapping[_TensorName, int]

    def shape(self, name: _TensorName) -> str:
        entry = self.source.manifest.entries[self.indexes[name]]
        return f"{entry.detail} complex" if entry.type.startswith("complex") else str(entry.detail)


def match_tensors(sources: Sequence[Source], selection: Selection, rule: Rule | None) -> Inputs:
    """Raise unless the sources have the same tensors, of those that `rule` and `selection` keep."""
    found = [_tensors_to_average(source, selection, rule) for source in sources]
    for tensors in found:
        _require_alike(tensors, found[-1])
    trees = [ManifestTree(source, None) for source in sources]
    inputs = {
        index: _stored_copies(trees, [tensors.indexes[name] for tensors in found])
        for name, index in found[-1].indexes.items()
    }
    for tree in trees:
        for message in tree.warnings():
            warn(f"In {tree.source.checkpoint.path}: {message}")
    return inputs


def averaged_manifest(last: Manifest, inputs: Inputs) -> Manifest:
    """Two tensors stay tied only if every source ties them, or their means could differ."""
    entries = list(last.entries)
    first_with: dict[tuple[StoredCopy, ...], int] = {}
    for index, copies in sorted(inputs.items()):
        entry, stored = last.entries[index], last.entries[copies[-1].entry]
        first = first_with.setdefault(copies, index)
        entries[index] = entry._replace(
            flags=entry.flags | (stored.flags & DIFFERS),
            layout=stored.layout,
            tie=-1 if first == index else first,
        )
    return dataclasses.replace(last, entries=entries)


def _tensors_to_average(source: Source, selection: Selection, rule: Rule | None) -> _Tensors:
    """Their names have the paths that `rule` gives them."""
    try:
        renamed = RenamedSource(source, rule) if rule else None
        tree = ManifestTree(renamed or source, None)
        selected = _selected_paths(tree, selection)
    except UsageError as error:
        raise UsageError(f"In {source.checkpoint.path}: {error}") from None
    indexes, quantized = {}, []
    for index, path in selected.items():
        entry = tree.entries[index]
        if tree.is_subclass(index) or _has_dtype(entry, _QUANTIZED_DTYPES):
            dtype = f" ({entry.type})" if entry.kind == TENSOR else ""
            quantized.append(tree.path(index) + dtype)
        elif _is_averaged(entry):
            is_per_rank = entry.flags & PER_RANK or len(tree.variants(index)) > 1
            saved_index = renamed.origins[index] if renamed else index
            assert saved_index is not None
            indexes[_TensorName(path, entry.holders if is_per_rank else 0)] = saved_index
    if quantized:
        raise UnsupportedStateError(
            f"{some(quantized)} in {source.checkpoint.path} cannot be averaged: a tensor that is "
            f"quantized, sparse or of a subclass is more than its numbers. {_REMEDY}"
        )
    return _Tensors(source, indexes)


def _selected_paths(tree: ManifestTree, selection: Selection) -> dict[int, tuple[str, ...]]:
    """By index, the path of each entry that is selected or lies below a selected one."""
    resolved = selection.resolve(tree, lambda index: not is_atomic(tree, index))
    named = {variant for index in resolved.entries for variant in tree.variants(index)}
    paths: list[tuple[str, ...]] = []
    selected = {}
    for index, entry in enumerate(tree.entries):  # A parent comes before its children.
        paths.append((*paths[entry.parent], str(entry.key)) if index else ())
        if index in named or entry.parent in selected:
            selected[index] = paths[index]
    return selected


def _has_dtype(entry: Entry, prefixes: tuple[str, ...]) -> bool:
    return entry.kind == TENSOR and entry.type.startswith(prefixes)


def _is_averaged(entry: Entry) -> bool:
    if entry.key == "step" and entry.detail == ():  # torch's optimizers count in a float tensor.
        return False
    return _has_dtype(entry, _AVERAGED_DTYPES) and not entry.flags & NUMPY


def _require_alike(first: _Tensors, second: _Tensors) -> None:
    problems = []
    if only_first := [str(name) for name in first.indexes if name not in second.indexes]:
        problems.append(f"only the first has {some(only_first, 5)}")
    if only_second := [str(name) for name in second.indexes if name not in first.indexes]:
        problems.append(f"only the second has {some(only_second, 5)}")
    reshaped = [
        f"{name} ({first.shape(name)} and {second.shape(name)})"
        for name in first.indexes
        if name in second.indexes and first.shape(name) != second.shape(name)
    ]
    if reshaped:
        problems.append(f"the shapes differ in {some(reshaped, 5)}")
    if problems:
        raise StateMismatchError(
            f"{_described(first.source)} and {_described(second.source)} cannot be averaged. Of "
            f"their floating-point tensors, {'; '.join(problems)}. {_REMEDY}"
        )


def _described(source: Source) -> str:
    checkpoint = source.checkpoint
    return f"{checkpoint.path} (thinned)" if THINNED in checkpoint.marks else checkpoint.path


def _stored_copies(trees: Sequence[ManifestTree], indexes: Sequence[int]) -> tuple[StoredCopy, ...]:
    """Where the ranks' copies differ, each is averaged with the same rank's, if there is one."""
    last = trees[-1]
    last_ranks = last.world_size, last.entries[indexes[-1]].holders
    differs_by_rank = _differs_by_rank(last, indexes[-1])
    copies = []
    for tree, index in zip(trees, indexes, strict=True):
        entry = tree.entries[index]
        has_same_ranks = (tree.world_size, entry.holders) == last_ranks
        if tree is last or (differs_by_rank and has_same_ranks):
            copies.append(StoredCopy(entry.tie if entry.tie >= 0 else index, rank=None))
        else:
            copies.append(StoredCopy(*tree.copy_of(index)))
    return tuple(copies)


def _differs_by_rank(tree: ManifestTree, index: int) -> bool:
    entry = tree.entries[index]
    stored = tree.entries[entry.tie] if entry.tie >= 0 else entry
    return bool((entry.flags | stored.flags) & (DIFFERS | PER_RANK)) or index in tree.variants_of
