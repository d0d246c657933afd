"""Builds the plain tree of any source: the data that `load` returns and the writers take.

A plain tree has only what `torch.load(weights_only=True)` accepts, except for stand-ins: a
`StoredTensor` for each tensor, and a `Tagged` for each sparse, quantized or subclassed tensor.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from shardkeep.common.placeholders import UNKNOWN_CLASS, Refused, StoredTensor
from shardkeep.common.schema import (
    DIFFERS,
    OURS,
    PER_RANK,
    TENSOR,
    VALUE,
    Key,
    Source,
    order_in,
    ranks_in,
)
from shardkeep.errors import StateMismatchError, UnsupportedStateError, some, warn
from shardkeep.formats import trees
from shardkeep.formats.selection import Selected, Selection, is_atomic, narrow
from shardkeep.state import problems
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import saved, schedulers
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import REFUSED, Decoder

_MAX_TRANSPOSED_BYTES = 256 << 20
"""Our shards are row-major, so each slab of a transposed tensor takes a pass over all of it."""


class ByRank(dict[str, Any]):
    """Each rank's copy of a tensor on which the ranks differed, under keys such as "rank 0"."""


def plain_tree(
    source: Source,
    selection: Selection,
    *,
    lenient: bool = False,
    streams: bool = False,
    by_name: bool = False,
    by_rank: bool = False,
    keeps_refused: bool = False,
) -> Any:
    """The selected entries, each still at its full path. No tensor is read.

    A `lenient` tree is only for display: it has a `Refused` for what cannot be loaded, and gives no
    warnings. With `streams`, the tree is for a writer, and a `Blob` may stand for large bytes.
    With `by_name`, our optimizers' state is under its parameters' names, and not their numbers.
    With `by_rank`, a tensor on which the ranks differed is a `ByRank`.
    With `keeps_refused`, an object that cannot be read as data is a `Refused`, and no error.
    """
    tree = ManifestTree(source, None, lenient=lenient)
    selected = selection.resolve(tree, functools.partial(_keeps_its_keys, tree))
    tree.fetch(selected.entries, all_ranks=True)
    builder = _Builder(tree, lenient=lenient, streams=streams, by_name=by_name, by_rank=by_rank)
    result = builder.build_selected(tree, selected, 0, ())
    if lenient:
        return result
    if builder.has_refused and not keeps_refused:
        _require_no_refused(result, source.checkpoint.path)
    for message in (*tree.warnings(), *builder.warnings()):
        warn(message)
    return result


def _keeps_its_keys(tree: ManifestTree, index: int) -> bool:
    """Whether an entry becomes a dict with the keys that it has in the manifest.

    Paths name the keys of the plain tree. So any other entry, such as an optimizer, whose state is
    stored by name and exported by number, must be built before a path can be followed into it.
    """
    entry = tree.entries[index]
    if is_atomic(tree, index) or entry.type in (*containers.SEQUENCES, "namedtuple"):
        return False
    is_scheduler = bool(schedulers.link_of(entry).optimizer)
    return not is_scheduler and bytes not in map(type, tree.children(index))


def _is_differing_tensor(tree: ManifestTree, index: int) -> bool:
    entry = tree.entries[index]
    stored = tree.entries[entry.tie] if entry.tie >= 0 else entry
    differs = bool(stored.flags & DIFFERS) or len(tree.variants(index)) > 1
    return differs and entry.kind == TENSOR and not tree.is_subclass(index)


def _require_no_refused(tree: Any, where: str) -> None:
    """Raise for the objects of another tool's file that could not be read as data."""
    if type(tree) is Refused and tree.name.startswith("__torch__."):
        raise UnsupportedStateError(
            f"{where} is a TorchScript archive, and only its code says which tensors are state. "
            "If you trust it, take `torch.jit.load(path).state_dict()`."
        )
    refused = [
        f"{trees.format_path(path)} ({leaf.name})"
        for path, leaf in trees.leaves(tree)
        if type(leaf) is Refused
    ]
    if refused:
        raise UnsupportedStateError(
            f"{where} holds objects that cannot be read as data: {some(refused)}. "
            "Ask for the other entries with `only=`, drop these with `rename={path: None}`, or, if "
            "you trust it, open it with torch.load(weights_only=False) or the tool that wrote it. "
            "An enum is read once your program has imported its class."
        )


class _Builder:
    """Its methods take the tree, because a `PerRank` is built from each rank's view of it."""

    def __init__(
        self, tree: ManifestTree, *, lenient: bool, streams: bool, by_name: bool, by_rank: bool
    ) -> None:
        self.has_refused = False
        self._lenient = lenient
        self._streams = streams
        self._by_name = by_name
        self._by_rank = by_rank
        self._decoder = Decoder(streams=streams)
        self._has_one_rank = tree.world_size == 1
        self._tie_targets = {entry.tie for entry in tree.entries}
        self._contiguous: dict[StoredTensor, StoredTensor] = {}
        # What the warnings will name.
        self._made_contiguous: list[str] = []
        self._merged_keys: list[str] = []
        self._unknown_objects: list[str] = []

    def build_selected(
        self, tree: ManifestTree, selected: Selected, index: int, path: trees.Path
    ) -> Any:
        if index in selected.entries:
            build = functools.partial(self._build, tree, index)
            whole = problems.built(build, functools.partial(tree.path, index))
            return narrow(whole, selected.entries[index], path)
        items = [
            (key, self.build_selected(tree, selected, child, (*path, key)))
            for key, child in selected.containers[index].items()
        ]
        if (versions := tree.child(index, containers.METADATA)) is not None:
            items.append((containers.METADATA, self._build(tree, versions)))
        return tree.assemble(index, items, self._decoder)

    def _build(self, tree: ManifestTree, index: int) -> Any:
        entry = tree.entries[index]
        if entry.flags & PER_RANK and tree.rank is None:
            return [self._of_rank(tree.as_rank(rank), index) for rank in range(tree.world_size)]
        if self._by_rank and tree.rank is None and _is_differing_tensor(tree, index):
            ranks = (
                rank for it in tree.variants(index) for rank in ranks_in(tree.entries[it].holders)
            )
            return ByRank(
                {f"rank {it}": self._of_rank(tree.as_rank(it), index) for it in sorted(ranks)}
            )
        if tree.is_subclass(index):
            return self._subclass(tree, index)
        if entry.kind == TENSOR:
            return self._tensor(tree, index)
        if entry.type == REFUSED:
            self.has_refused = True
            return Refused(entry.detail[0])
        if entry.detail[-1:] == (UNKNOWN_CLASS,):
            name, module, _ = entry.detail
            self._unknown_objects.append(f"{tree.path(index)} ({module}.{name})")
        try:
            built = self._scheduler(tree, index) or saved.build(
                tree,
                index,
                self._decoder,
                functools.partial(self._build, tree),
                by_name=self._by_name,
            )
        except UnsupportedStateError:
            if self._lenient and entry.kind == VALUE:
                return Refused("a value that cannot be built here")
            raise
        while self._decoder.collided:
            self._merged_keys.append(f"{self._decoder.collided.pop()!r} in {tree.path(index)}")
        return built

    def _of_rank(self, tree: ManifestTree, index: int) -> Any:
        own = next(filter(tree.holds, tree.variants(index)), None)
        return None if own is None else self._build(tree, own)

    @functools.cached_property
    def _classes(self) -> containers.Classes:
        return containers.safe_classes()

    def _subclass(self, tree: ManifestTree, index: int) -> Any:
        from shardkeep.state.subclasses import saved as saved_subclasses

        try:
            return saved_subclasses.whole(tree, index, self._classes)
        except (StateMismatchError, UnsupportedStateError):
            if self._lenient:
                return Refused("a tensor subclass whose shards cannot be joined")
            raise

    def _tensor(self, tree: ManifestTree, index: int) -> StoredTensor:
        entry = tree.entries[index]
        if self._has_one_rank and entry.tie < 0 and index not in self._tie_targets:
            # A shortcut: there is no copy to choose, and no other entry has the same tensor.
            order = order_in(entry.flags, len(entry.detail))
            stored = StoredTensor(entry.type, entry.detail, tree.source.handle(index, 0), order)
        else:
            stored = tree.stored(index)
        if not (self._streams and stored.order and stored.order[0] != 0):
            return stored
        if stored.nbytes <= _MAX_TRANSPOSED_BYTES or tree.source.format != OURS:
            return stored
        if stored not in self._contiguous:
            self._contiguous[stored] = dataclasses.replace(stored, order=())
            self._made_contiguous.append(tree.path(index))
        return self._contiguous[stored]

    def _scheduler(self, tree: ManifestTree, index: int) -> Any:
        """A scheduler's state with one list item for each exported group; None for other entries.

        An export merges the groups of pipeline stages, so it may have fewer than were saved.
        """
        path = schedulers.link_of(tree.entries[index]).optimizer
        if not path or tree.rank is not None:
            return None
        at: int | None = 0
        for key in path:
            at = tree.child(at, key) if at is not None and isinstance(key, Key) else None
        if at is None or tree.entries[at].flags & PER_RANK:
            return None
        optimizer = saved.read(tree, at, self._decoder)
        groups = optimizer.groups if optimizer else []
        return schedulers.regrouped(tree, index, self._decoder, groups, saved.merged(groups))

    def warnings(self) -> list[str]:
        messages = []
        if self._merged_keys:
            messages.append(
                "Keys that differ only in type become one as plain data, and only the last item is "
                f"kept: {some(self._merged_keys)}. `restore` keeps them all."
            )
        if self._made_contiguous:
            messages.append(
                "These lay transposed in memory, and are too large to be streamed so: "
                f"{some(self._made_contiguous)}. They are exported contiguous, with the same "
                "values."
            )
        if self._unknown_objects:
            messages.append(
                "These hold objects whose classes are not imported, so each object is given as the "
                f"data that its pickle holds: {some(self._unknown_objects)}. That is its "
                "attributes or fields, unless the class has a method such as `__getstate__`."
            )
        if self._decoder.lacking:
            messages.append("An int too large for `weights_only` is given as a hexadecimal str.")
        return messages
