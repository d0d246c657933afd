"""Matches the manifests of an average's sources: which tensors are averaged, and with which."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.common import tensor_bytes
from shardkeep.common.schema import (
    DIFFERS,
    NUMPY,
    PER_RANK,
    TENSOR,
    THINNED,
    Entry,
    Manifest,
    Source,
    ranks_in,
)
from shardkeep.errors import StateMismatchError, UnsupportedStateError, UsageError, some, warn
from shardkeep.formats.selection import Selection, is_atomic
from shardkeep.restoring import equal_tensors
from shardkeep.restoring.renaming import Rule
from shardkeep.restoring.sources import CheckpointSource, RenamedSource
from shardkeep.state import model_configs
from shardkeep.state.frozen_base import SavedBase
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.names import without_wrappers
from shardkeep.state.values import containers

_AVERAGED_DTYPES = ("float16", "bfloat16", "float32", "float64", "complex")
_QUANTIZED_DTYPES = ("float8", "float4")
"""Both are the beginnings of names. A quantized float means nothing without its scale."""
_INTEGER_DTYPES = ("int", "uint", "bool")
_GENERATOR_SHAPES = ((5056,), (16,))
"""Those of the bytes that `get_rng_state` returns for the CPU and for an accelerator."""
_LORA_FACTOR = re.compile(
    r"(\b|_)(lora[._](embedding_|linear_layer\.)?(a|b|down|up)(\b|_)|hada_w|lokr_w)", re.IGNORECASE
)
"""In the name of a low-rank adapter's matrix, which means something only in its product."""
_TRAINER_FOLDER = re.compile(r"(.*)/checkpoint-\d+(/|$)")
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
    models: Mapping[tuple[str, ...], tuple[Any, ...]]
    """By path, the `detail` of each state dict, which has what the source knows of that model."""
    integers: Mapping[_TensorName, int]
    """The integer tensors that may be quantized weights."""

    def ties(self) -> dict[_TensorName, list[_TensorName]]:
        """For each name, all names of that tensor."""
        entries, groups = self.source.manifest.entries, defaultdict(list)
        stored = {n: i if entries[i].tie < 0 else entries[i].tie for n, i in self.indexes.items()}
        for name, index in stored.items():
            groups[index].append(name)
        return {name: groups[index] for name, index in stored.items()}

    def shape(self, name: _TensorName) -> str:
        entry = self.source.manifest.entries[self.indexes[name]]
        return f"{entry.detail} complex" if entry.type.startswith("complex") else str(entry.detail)


def match_tensors(
    sources: Sequence[Source],
    selection: Selection,
    rule: Rule | None,
    same_run: bool,
    rank: int,
    world_size: int,
) -> Inputs:
    """Raise unless the tensors that `rule` and `selection` keep have a mean.

    The ranks of a job share the reading that this takes, so each may find another fault.
    """
    last = _tensors_to_average(sources[-1], selection, rule)
    found = []
    for source in sources[:-1]:
        if selection.single and _is_bare(source, selection.single):
            tensors = _tensors_to_average(source, Selection(None), rule, selection.single)
        else:
            tensors = _tensors_to_average(source, selection, rule)
        found.append(_with_ties_of(last, tensors))
        _require_same_names_and_shapes(found[-1], last)
        _require_equal_integers(found[-1], last, rank, world_size)
        if not same_run and _run_of(source) != _run_of(last.source):
            _require_equal_lora(found[-1], last, rank, world_size)
        _compare_models(tensors, last)
    found.append(last)
    trees = [ManifestTree(source, None) for source in sources]
    inputs = {
        index: _stored_copies(trees, [tensors.indexes[name] for tensors in found])
        for name, index in found[-1].indexes.items()
    }
    for tree in trees:
        for message in tree.warnings():
            warn(f"In {tree.source.checkpoint.path}: {message}")
    return inputs


def averaged_manifest(manifests: Sequence[Manifest], inputs: Inputs) -> Manifest:
    """Two tensors stay tied only if every source ties them, or their means could differ."""
    last = manifests[-1]
    entries = list(last.entries)
    first_with: dict[tuple[StoredCopy, ...], int] = {}
    for index, copies in sorted(inputs.items()):
        entry, stored = last.entries[index], last.entries[copies[-1].entry]
        first = first_with.setdefault(copies, index)
        dtypes = {it.entries[copy.entry].type for it, copy in zip(manifests, copies, strict=True)}
        entries[index] = entry._replace(
            type=tensor_bytes.DTYPE_NAMES[
                functools.reduce(torch.promote_types, map(tensor_bytes.dtype_of, dtypes))
            ],
            flags=entry.flags | (stored.flags & DIFFERS),
            layout=stored.layout,
            tie=-1 if first == index else first,
        )
    return dataclasses.replace(last, entries=entries)


def _is_bare(source: Source, wanted: str) -> bool:
    """Whether the source is only weights, as a hub folder is, and so stands for that entry."""
    tree = ManifestTree(source, None)
    top = {key: it for key, it in tree.children(0).items() if key != containers.METADATA}
    has_it = any(key == wanted or str(key).startswith(f"{wanted}.") for key in top)
    return not has_it and all(map(tree.is_tensor, top.values()))


def _tensors_to_average(
    source: Source, selection: Selection, rule: Rule | None, prefix: str = ""
) -> _Tensors:
    """Their names have the paths that `rule` gives them, after `prefix`, and with no wrappers."""
    try:
        renamed = RenamedSource(source, rule) if rule else None
        tree = ManifestTree(renamed or source, None)
        selected = _selected_paths(tree, selection)
    except UsageError as error:
        raise UsageError(f"In {source.checkpoint.path}: {error}") from None
    indexes: dict[_TensorName, int] = {}
    integers: dict[_TensorName, int] = {}
    models, quantized = {}, []
    with_floats = {tree.entries[it].parent for it in selected if _is_averaged(tree.entries[it])}
    for index, path in selected.items():
        entry = tree.entries[index]
        if tree.is_subclass(index) or _has_dtype(entry, _QUANTIZED_DTYPES):
            dtype = f" ({entry.type})" if entry.kind == TENSOR else ""
            quantized.append(tree.path(index) + dtype)
        elif _is_averaged(entry) or _may_be_quantized_weight(entry, entry.parent in with_floats):
            is_per_rank = entry.flags & PER_RANK or len(tree.variants(index)) > 1
            saved_index = renamed.origins[index] if renamed else index
            assert saved_index is not None
            full_path = (*filter(None, prefix.split("/")), *path)
            name = _TensorName(full_path, entry.holders if is_per_rank else 0)
            (indexes if _is_averaged(entry) else integers)[name] = saved_index
        elif entry.type == "OrderedDict":
            models[path] = entry.detail
    if quantized:
        raise UnsupportedStateError(
            f"{some(quantized)} in {source.checkpoint.path} cannot be averaged: a tensor that is "
            f"quantized, sparse or of a subclass is more than its numbers. {_REMEDY}"
        )
    return _Tensors(source, _without_wrappers(indexes), models, _without_wrappers(integers))


def _without_wrappers(indexes: dict[_TensorName, int]) -> dict[_TensorName, int]:
    unwrapped = {
        name._replace(path=tuple(map(without_wrappers, name.path))): index
        for name, index in indexes.items()
    }
    return unwrapped if len(unwrapped) == len(indexes) else indexes


def _with_ties_of(last: _Tensors, other: _Tensors) -> _Tensors:
    """Give `other` the names that `last` has for tied tensors. Hub folders store only one."""
    indexes = dict(other.indexes)
    for name, twins in last.ties().items():
        if name not in indexes and (known := [it for it in twins if it in other.indexes]):
            indexes[name] = other.indexes[known[0]]
    for name, twins in other.ties().items():
        if name not in last.indexes and any(it in last.indexes for it in twins):
            del indexes[name]
    return other._replace(indexes=indexes)


def _require_equal_integers(other: _Tensors, last: _Tensors, rank: int, world_size: int) -> None:
    shared = {
        it: (other.integers[it], i) for it, i in last.integers.items() if it in other.integers
    }
    if name := _first_unequal(other.source, last.source, shared, rank, world_size):
        raise UnsupportedStateError(
            f"{_described(other.source)} and {_described(last.source)} cannot be averaged: they "
            f"differ in {name}, whose integers have no mean. Nothing was changed. Dequantize the "
            "sources first, or if those are no weights, leave them out with `only=` or `rename=`."
        )


def _require_equal_lora(other: _Tensors, last: _Tensors, rank: int, world_size: int) -> None:
    names = (name for name in last.indexes if _LORA_FACTOR.search(str(name)))
    factors = {name: (other.indexes[name], last.indexes[name]) for name in names}
    if name := _first_unequal(other.source, last.source, factors, rank, world_size):
        raise UnsupportedStateError(
            f"{_described(other.source)} and {_described(last.source)} cannot be averaged: they "
            f"are not known to be of one run, and differ in {name}. The mean of adapters' matrices "
            "is not the mean of their products. Nothing was changed. Merge each with "
            "`export_pretrained(..., merge=True)`, and average those folders. If they are of one "
            "run, pass `same_run=True` to `average`."
        )


def _first_unequal(
    other: Source,
    last: Source,
    indexes: Mapping[_TensorName, tuple[int, int]],
    rank: int,
    world_size: int,
) -> _TensorName | None:
    """`indexes` has the entries that a tensor has in the two sources."""
    if not indexes:
        return None
    other_tree, last_tree = (ManifestTree(it, None, lenient=True) for it in (other, last))
    names, pairs = [], []
    for name, (in_other, in_last) in indexes.items():
        holders = ranks_in(last_tree.entries[in_last].holders)
        for holder in holders if _differs_by_rank(last_tree, in_last) else [next(holders)]:
            names.append(name)
            stored = other_tree.as_rank(holder).stored(in_other)
            pairs.append((stored, last_tree.as_rank(holder).stored(in_last)))
    position = equal_tensors.first_unequal((other, last), pairs, rank, world_size)
    return None if position is None else names[position]


def _run_of(source: Source) -> str:
    """Other tools store no run, but stock Trainer gives each run's folders one parent."""
    if isinstance(source, CheckpointSource):
        return source.commit.run
    folder = _TRAINER_FOLDER.match(source.checkpoint.path)
    return folder[1] if folder else source.checkpoint.path


def _compare_models(first: _Tensors, second: _Tensors) -> None:
    """The same numbers mean something else on another frozen base, or under another config."""
    both = f"{_described(first.source)} and {_described(second.source)}"
    for path in first.models.keys() & second.models.keys():
        one, two = first.models[path], second.models[path]
        if weights := SavedBase(one).differences_from(SavedBase(two)):
            raise StateMismatchError(
                f"{both} cannot be averaged, because they were trained on different frozen "
                f"weights: {some(weights)}. Nothing was changed. Average the whole models instead."
            )
        if settings := model_configs.differences(one, two):
            warn(
                f"{both} have different configs for {'/'.join(path)}, in {some(settings)}. "
                "The average has those of the second."
            )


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


def _may_be_quantized_weight(entry: Entry, is_beside_floats: bool) -> bool:
    """True for an integer matrix, and for an integer vector that may hold packed weights.

    Other integers, such as counters, indexes and generators' states, come from the last source.
    """
    if not _has_dtype(entry, _INTEGER_DTYPES) or entry.flags & NUMPY or math.prod(entry.detail) < 2:
        return False
    if len(entry.detail) > 1:
        return True
    is_generator = entry.type == "uint8" and entry.detail in _GENERATOR_SHAPES
    return is_beside_floats and not is_generator and entry.type not in ("int64", "bool")


def _require_same_names_and_shapes(first: _Tensors, second: _Tensors) -> None:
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
