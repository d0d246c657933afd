"""Builds saved values as new objects, where the live state has none to fill."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable
from typing import Any

import torch

from shardkeep.common import devices
from shardkeep.common.schema import NUMPY, ON_DEVICE, PARAMETER, PER_RANK, SHARDED, TENSOR, Key
from shardkeep.state import shards
from shardkeep.state.capture import Captured
from shardkeep.state.live import ContainerNode, LiveNode
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.optimizers import saved
from shardkeep.state.restore import aliases
from shardkeep.state.restore.mismatches import LoadReport, Mismatches, RestoreWarnings
from shardkeep.state.restore.paths import NamedPaths
from shardkeep.state.restore.subclasses import SubclassRestorer
from shardkeep.state.restore.targets import Targets
from shardkeep.state.shards import LocalShard
from shardkeep.state.values import containers, decoding
from shardkeep.state.values.decoding import Decoder

_RESHARD = (
    "To say what it becomes, wrap it in `shardkeep.PerRank(x, reshard=function)`; to start it "
    'afresh, pass `reshard="reset"`. A `shardkeep.ElasticDataLoader` needs neither.'
)


class Rebuilder:
    """Builds values, and holds what all parts of one match share.

    The tensors that it returns are uninitialized until the read.
    """

    def __init__(
        self,
        live: Captured,
        tree: ManifestTree,
        world_size: int,
        *,
        moves: devices.Moves,
        strict: bool,
        skip: Iterable[str] = (),
        grow: Iterable[str] = (),
    ) -> None:
        self.tree = tree
        self.skip = NamedPaths(skip, live.root, tree)
        self.grow = NamedPaths(grow, live.root, tree)
        self.mismatches = Mismatches()
        self.warnings = RestoreWarnings()
        self.report = LoadReport(strict)
        self.targets = Targets(live, tree, self.mismatches, self.warnings)
        self._classes = containers.safe_classes() | live.classes
        self.decoder = Decoder(self._classes)
        self.subclasses = SubclassRestorer(
            tree,
            self.targets,
            self.mismatches,
            self.warnings,
            live.table.shard_finder,
            self._classes,
        )
        self.former_paths: dict[str, str] = {}
        """By path, for the parameters of `weight_norm`, the path under which each was saved."""
        self.saved_shapes: dict[str, tuple[int, ...]] = {}
        """By path, the saved shape of each parameter that custom loading code may resize to it."""
        self._moves = moves
        self.newer: decoding.Newer = {}
        self._live = live
        self._world_size = world_size

    def unshared_arrays(self) -> set[int]:
        return aliases.unshared_arrays(self._live)

    def is_per_rank(self, index: int) -> bool:
        return bool(self.tree.entries[index].flags & PER_RANK)

    def local_shard(self, tensor: Any, index: int) -> LocalShard:
        """A tensor's local shard. For a per-rank entry, the local tensor counts as the whole."""
        shard_finder = self._live.table.shard_finder
        return shard_finder.local_shard(
            shards.local_part(tensor) if self.is_per_rank(index) else tensor
        )

    def take(self, index: int) -> bool:
        """Record that this rank uses the entry.

        Returns False if it is other ranks' per-rank state.
        """
        self.mismatches.taken.update(self.tree.variants(index))
        if self.is_per_rank(index) and not self.tree.holds(index):
            self.note_other_ranks(index, self.tree.world_size)
            return False
        return True

    def note_other_ranks(self, index: int, savers: int, remedy: str = _RESHARD) -> None:
        """Record a mismatch for per-rank state of which this rank has saved no copy."""
        here = f"there are {self._world_size}"
        if savers == self._world_size:
            here = f"is also wanted by rank {self.tree.rank}"
        there = f"is each rank's own, from {savers} {'rank' if savers == 1 else 'ranks'}"
        self.mismatches.add(self.tree.path(index), there, here, remedy)

    def of_every_rank(self, index: int) -> list[Any]:
        """Read each saving rank's copy of the entry now, to the host. None if a rank has none."""
        tree, on_host = self.tree.as_rank(0), (devices.HOST, devices.HOST)
        reader = Rebuilder(self._live, tree, 1, moves=on_host, strict=True)
        tree.fetch(tree.variants(index), all_ranks=True)
        copies = []
        for rank in range(tree.world_size):
            tree.rank = rank
            own = next(filter(tree.holds, tree.variants(index)), None)
            copies.append(None if own is None else reader.value(own))
        reader.targets.read()
        self.warnings.lacking.update(reader.warnings.lacking)
        return copies

    def mismatch(self, live: LiveNode, index: int, here: str) -> Any:
        """Record that the entry is of another kind than the live node, which stays as it is."""
        entry = self.tree.entries[index]
        there = ("is a container", "is a plain value", "is a tensor")[entry.kind]
        if entry.type == decoding.REFUSED:
            there = f"is {entry.detail[0]}, which cannot be read as data,"
        elif self.tree.is_subclass(index):
            there = "is a tensor"
        self.mismatches.mismatched[self.tree.path(index)] = (there, here)
        return live.value

    def value(self, index: int, own_classes: containers.Classes | None = None) -> Any:
        """Build whatever was saved at the entry; None if it is other ranks' per-rank state."""
        if not self.take(index):
            return None
        entry = self.tree.entries[index]
        if self.tree.is_subclass(index):
            return self.subclass(index, None)
        if entry.kind != TENSOR:
            decoder = self._decoder_with(own_classes or {})
            content = self.tree.content(index) if self.skip else {}
            if self.skip.entries.isdisjoint(content.values()) or entry.type == containers.OPTIMIZER:
                built = saved.build(self.tree, index, decoder, self.value)
            else:
                wanted = {key: at for key, at in content.items() if at not in self.skip.entries}
                items = [(key, self.value(at)) for key, at in wanted.items()]
                built = self.tree.assemble(index, items, decoder)
            self.note_lacking(decoder, index)
            return built
        tensor = self.tensor(index, None)
        if entry.flags & PARAMETER and not entry.flags & NUMPY and entry.tie < 0:
            return torch.nn.Parameter(tensor, tensor.is_floating_point())
        return tensor

    def with_skipped(self, new: Any, live: LiveNode, index: int) -> Any:
        """A value that was built whole, with the live items at the paths of `skip=` inside it."""
        if not self.skip:
            return new
        return self.skip.with_live_items(new, live.value, self.tree.prefix(index)[:-1])

    def tensor(
        self, index: int, device: torch.device | None, *, is_whole_here: bool = False
    ) -> Any:
        """A fresh, whole tensor or array. With no `device`, it goes to the kind it was saved from.

        One that was sharded gets a warning, unless `is_whole_here` says that the live one is whole.
        """
        entry = self.tree.entries[index]
        if entry.flags & SHARDED and self._world_size > 1 and not is_whole_here:
            self.warnings.gathered.append(self.tree.path(index))
        if entry.flags & NUMPY:
            return self.targets.fresh(index, devices.HOST).numpy()
        return self.targets.fresh(index, device or self._moves[bool(entry.flags & ON_DEVICE)])

    def subclass(
        self, index: int, device: torch.device | None, *, is_whole_here: bool = False
    ) -> Any:
        """As `tensor`, for a tensor subclass."""
        flags = 0
        for at in (index, *self.tree.children(index).values()):
            flags |= self.tree.entries[at].flags
        if flags & SHARDED and self._world_size > 1 and not is_whole_here:
            self.warnings.gathered.append(self.tree.path(index))
        return self.subclasses.fresh(
            index, device or self._moves[bool(flags & ON_DEVICE)] or self.targets.device_for(flags)
        )

    def container(
        self, index: int, items: list[tuple[Key, Any]], like: Any, kind: ContainerNode | None = None
    ) -> Any:
        """Build the saved type of container around these items, or the type of `kind` if given.

        `like` is the live container at that path, whose class is preferred.
        """
        own_classes: containers.Classes = {}
        containers.split(like, own_classes)
        decoder = self._decoder_with(own_classes)
        if kind is None:
            built = self.tree.assemble(index, items, decoder)
        else:
            pairs = [(decoder.key(key), item) for key, item in items]
            built = decoder.container(kind.tag, kind.detail, pairs)
        self.note_lacking(decoder, index)
        return built

    def _decoder_with(self, own_classes: containers.Classes) -> Decoder:
        """A decoder that prefers the live value's own classes, because class names need not be
        unique.
        """
        classes = self._classes
        return Decoder(ChainMap(own_classes, classes) if own_classes else classes, self.newer)

    def note_lacking(self, decoder: Decoder, index: int) -> None:
        """Record a warning at this entry for the classes that the decoder could not find."""
        if decoder.lacking:
            self.warnings.lacking[self.tree.path(index)] = ", ".join(sorted(decoder.lacking))
            decoder.lacking.clear()
