"""Matches a live state against a checkpoint. Nothing changes until `read` and `apply`."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable
from typing import Any

import torch

from shardkeep.errors import some
from shardkeep.schema import CONTAINER, NUMPY, PARAMETER, PER_RANK, SHARDED, TENSOR, Key, join_path
from shardkeep.state import containers, pieces, saved_optimizers, schedulers, values
from shardkeep.state.aliases import Aliases, owns_its_memory
from shardkeep.state.capture import Capture
from shardkeep.state.changes import Changes
from shardkeep.state.live import (
    Branch,
    Dense,
    Holder,
    Live,
    Optim,
    Own,
    Plain,
    is_data,
    is_plain,
    is_state_dict,
)
from shardkeep.state.markers import RNG, PerRank, Stages
from shardkeep.state.modules import ModuleState, other_versions, without_wrappers
from shardkeep.state.pieces import Piece
from shardkeep.state.refill import Refiller
from shardkeep.state.restore_optimizers import OptimizerRestore, settings_of_another_kind
from shardkeep.state.saved import SavedTree, Source
from shardkeep.state.targets import Findings, Targets, is_fillable
from shardkeep.state.values import Decoder
from shardkeep.torch_private import EXTRA_STATE

_LEAST_REUSED_BYTES = 4096
"""An object gets fresh tensors, as from `torch.load`; from this size on, its own are filled."""


class Restore:
    """Three kinds of place are restored in three ways.

    The caller's own containers and a module's tensors are *pinned*: they keep their identity, and
    keys and shapes must fit. An object's state dict is *loose*: it is rebuilt as it was saved,
    with the live one as a guide to layouts. A plain value is built loose, then put in its place.
    """

    def __init__(self, capture: Capture, source: Source, rank: int, world_size: int) -> None:
        same_size = world_size == source.manifest.world_size
        self.tree = SavedTree(source, rank if same_size else None)
        self.findings = Findings()
        self._aliases = Aliases(capture.root)
        self.targets = Targets(self.tree, self.findings, self._aliases)
        self._classes = capture.classes
        self._unsaved = capture.warnings
        self.decoder = Decoder(capture.classes)
        self._cutter = pieces.Cutter(world_size)
        self._rank, self._world_size = rank, world_size
        self._modules: tuple[ModuleState, ...] = ()
        self._in_own = False
        self._refilling = False
        self._has_objects = False
        self._optimizers: dict[tuple[int, ...], OptimizerRestore] = {}
        self._schedulers: list[tuple[Holder, int]] = []
        self._absent: list[tuple[str, Live]] = []
        self._left: list[str] = []
        self._left_by = self.tree.world_size
        self._gathered: list[str] = []
        self._lacking: dict[str, str] = {}
        self._changes = Changes()
        self._refiller = Refiller(self._changes)

        root, tops = capture.root, self.tree.children(0)
        if isinstance(root, Branch) and (model := self._lone_model(root, tops)):
            root = model
        if isinstance(root, Branch):
            self.tree.fetch(tops[key] for key in root.children if key in tops)
            self._pinned_branch(root, 0, {k: i for k, i in tops.items() if k in root.children})
        else:
            self.tree.fetch([0])
            self._pinned(root, 0)
        self._plan_schedulers()
        # A name that is absent is no loss if it is tied to one that is filled.
        self.findings.missing += [
            path
            for path, live in self._absent
            if _matters(live) and (not isinstance(live, Dense) or self.targets.is_free(live.piece))
        ]

    def _lone_model(self, root: Branch, tops: dict[Key, int]) -> Live | None:
        """`{"model": model}` also takes a file that holds a bare state dict."""
        (key, only), *others = root.children.items() or [("", None)]
        if others or key in tops or not (isinstance(only, Holder) and only.modules):
            return None
        assert isinstance(only.inner, Branch)
        return only if self._module_keys(only.inner, 0).keys() & only.inner.children else None

    def overwritten(self) -> set[Hashable]:
        """The memory, of all that the caller's state had, which `read` will fill."""
        return self.targets.memory & self._aliases.pieces.keys()

    def read(self) -> None:
        self.targets.read()

    def apply(self) -> None:
        uncasts = (uncast for it in self._optimizers.values() for uncast in it.uncasts)
        self._changes.apply([self.targets.loading(), *(uncast.hooked() for uncast in uncasts)])

    def is_own(self, index: int) -> bool:
        return bool(self.tree.nodes[index].flags & PER_RANK)

    def piece(self, tensor: Any, index: int) -> Piece:
        return self._cutter.piece(pieces.local_part(tensor) if self.is_own(index) else tensor)

    def _take(self, index: int) -> bool:
        """Note that this rank asks for the node. False if it is other ranks' own."""
        self.findings.taken.update(self.tree.variants(index))
        if self.is_own(index) and not self.tree.holds(index):
            self._left.append(self.tree.path(index))
            return False
        return True

    def _mismatch(self, live: Live, index: int, here: str) -> Any:
        node = self.tree.nodes[index]
        there = ("is a container", "is a plain value", "is a tensor")[node.kind]
        self.findings.mismatched[self.tree.path(index)] = (there, here)
        return live.value

    def _pinned(self, live: Live, index: int) -> Any:
        """What belongs in the live one's place: nearly always the same object."""
        if not self._take(index):
            return live.value
        node = self.tree.nodes[index]
        if isinstance(live, Own):
            return self._own(live, index, self._pinned)
        if isinstance(live, Holder):
            return self._holder(live, index)
        if isinstance(live, Dense) and not live.flags & NUMPY:
            return self._in_place(live, index)
        if isinstance(live, Branch) and not is_plain(live) and node.type != containers.OPTIMIZER:
            if node.kind != CONTAINER:
                return self._mismatch(live, index, "holds tensors")
            return self._pinned_branch(live, index, self.tree.children(index))
        self._refilling = True
        new = self.loose(live, index)
        self._refilling = False
        return self._refiller.refill(live.value, new)

    def _own(self, live: Own, index: int, visit: Callable[[Live, int], Any]) -> Any:
        outer, held = self._in_own, live.inner
        like = held.inner.value if isinstance(held, Holder) else held.value
        if count := 0 if outer else self.tree.by_rank(index, like):
            if count != self._world_size:
                self._left.append(self.tree.path(index))
                self._left_by = count
                return live.value
            index = self.tree.pick(index, self._rank)
        self._in_own = True
        new = visit(live.inner, index)
        self._in_own = outer
        if isinstance(live.value, PerRank):
            self._changes.add(setattr, live.value, "value", new)
        return live.value

    def _pinned_branch(self, live: Branch, index: int, saved: dict[Key, int]) -> Any:
        items = self._match_keys(live, index, saved, lambda _: self._pinned)
        changed = [(key, new) for key, new in items if new is not live.children[key].value]
        if changed and isinstance(live.value, tuple):
            return tuple.__new__(type(live.value), (new for _, new in items))
        for key, new in changed:
            name = self.decoder.key(key)
            self._changes.add(containers.put, live.value, name, new)
        return live.value

    def _match_keys(
        self, live: Branch, index: int, saved: dict[Key, int], visitor: Callable[[Key], Any]
    ) -> list[tuple[Key, Any]]:
        items = []
        for key, child in live.children.items():
            if key in saved:
                items.append((key, visitor(key)(child, saved[key])))
            else:
                path = join_path([self.tree.path(index), key] if index else [key])
                self._absent.append((path, child))
                items.append((key, child.value))
        self.findings.passed_over.update(i for key, i in saved.items() if key not in live.children)
        return items

    def _in_place(self, live: Dense, index: int) -> Any:
        node = self.tree.nodes[index]
        if node.kind != TENSOR:
            return self._mismatch(live, index, "is a tensor")
        piece = self.piece(live.value, index) if self.is_own(index) else live.piece
        if node.detail != piece.shape:
            # One side is a placeholder. Anything more is a mismatch, to be found beforehand.
            if not piece.sharded and min(math.prod(node.detail), math.prod(piece.shape)) <= 1:
                names = node.key, without_wrappers(str(node.key))
                if any(name in module.resizable for module in self._modules for name in names):
                    return self.targets.fresh(index, live.value.device)
            shapes = (f"has shape {node.detail}", str(piece.shape))
            self.findings.mismatched[self.tree.path(index)] = shapes
        elif is_fillable(piece):
            self.targets.fill(piece, index, is_parameter=bool(live.flags & PARAMETER))
        elif piece.sharded or self._modules:
            return self._mismatch(live, index, "is expanded, and so cannot be filled,")
        else:
            return self.targets.fresh(index, piece.views[0].device)
        return live.value

    def _module_keys(self, live: Branch, index: int) -> dict[Key, int]:
        """A state dict that someone took from a wrapped model has the wrappers in its names."""
        saved = self.tree.children(index)
        if live.children.keys() <= saved.keys():
            return saved
        renamed = {
            key if key in live.children or not isinstance(key, str) else without_wrappers(key): i
            for key, i in saved.items()
        }
        return renamed if len(renamed) == len(saved) else saved

    def _holder(self, live: Holder, index: int) -> Any:
        node, before = self.tree.nodes[index], len(self.findings.mismatched)
        if live.schedules and node.kind == CONTAINER:
            self._schedulers.append((live, index))
            return live.value
        if live.modules:
            if node.kind != CONTAINER:
                return self._mismatch(live, index, "is a module")
            state = self._module_state(live, index)
        elif node.type in ("none", "scalar") and isinstance(live.inner.value, dict):
            what = (
                "an optimizer" if isinstance(live.inner, Optim) else "an object with a state dict"
            )
            return self._mismatch(live, index, f"is {what}")
        else:
            self._has_objects |= not isinstance(live.value, RNG | torch.optim.Optimizer | Stages)
            state = self.loose(live.inner, index)
            if len(self.findings.mismatched) > before and state is live.inner.value:
                return live.value
        self._changes.load(live, state, self.tree.path(index))
        return live.value

    def _module_state(self, live: Holder, index: int) -> Any:
        assert isinstance(live.inner, Branch)
        outer, self._modules = self._modules, live.modules
        items = self._match_keys(
            live.inner,
            index,
            self._module_keys(live.inner, index),
            lambda key: self.loose if str(key).endswith(EXTRA_STATE) else self._pinned,
        )
        self._modules = outer
        node = self.tree.nodes[index]
        saved = node.detail if node.type == "OrderedDict" else ()
        return containers.plain("OrderedDict", other_versions(saved, live.inner.detail), items)

    def _plan_schedulers(self) -> None:
        """Last, when it is known which saved group each live one continues."""
        unscheduled = dict(self._optimizers)
        for live, index in self._schedulers:
            key, state = tuple(map(id, live.schedules)), None
            unscheduled.pop(key, None)
            if optimizer := self._optimizers.get(key):
                groups = optimizer.saved.groups, optimizer.continued
                state = schedulers.regrouped(
                    self.tree, index, self.decoder, *groups, live.inner.value
                )
            self._has_objects |= optimizer is None  # Its optimizer may wrap several.
            if state is None:
                state = self.loose(live.inner, index)
            self._changes.load(live, state, self.tree.path(index))
        for optimizer in unscheduled.values() if self._has_objects else ():  # One may hide it.
            groups = optimizer.saved.groups, optimizer.continued
            had_one = any("initial_lr" in group.options for group in groups[0])
            if had_one and optimizer.is_scheduled and not schedulers.in_saved_order(*groups):
                self.tree.misplaced[f"the scheduler of {optimizer.path}"] = None

    def loose(self, live: Live | None, index: int, of_module: bool = False) -> Any:
        """The saved value. Its tensors are there, but hold nothing until `read`."""
        if not self._take(index):
            return live.value if live else None
        node = self.tree.nodes[index]
        if isinstance(live, Own):
            return self._own(live, index, self.loose)
        if isinstance(live, Holder):
            return self._holder(live, index)
        if isinstance(live, Optim):
            return self._optimizer(live, index)
        if node.kind == TENSOR:
            return self._loose_tensor(live if isinstance(live, Dense) else None, index, of_module)
        if (
            isinstance(live, Branch)
            and node.kind == CONTAINER
            and node.type != containers.OPTIMIZER
        ):
            return self._loose_branch(live, index)
        if isinstance(live, Dense) and live.piece.sharded:
            return self._mismatch(live, index, "is a sharded tensor")
        classes: containers.Classes = {}
        if isinstance(live, Plain):
            values.dumps(live.value, classes)
        decoder = self._decoder_with(classes)
        built = self.tree.build(index, decoder, functools.partial(self.loose, None))
        self._note_lacking(decoder, index)
        return built

    def _decoder_with(self, own: containers.Classes) -> Decoder:
        """The live value's own classes come first, because names need not be unique."""
        return Decoder(ChainMap(own, self._classes), self._refiller.newer)

    def _note_lacking(self, decoder: Decoder, index: int) -> None:
        if decoder.lacking:
            self._lacking[self.tree.path(index)] = ", ".join(sorted(decoder.lacking))
            decoder.lacking.clear()

    def _loose_branch(self, live: Branch, index: int) -> Any:
        tree, everything = self.tree, self.tree.children(index)
        keys, of_module = tree.content(index), is_state_dict(live)
        if tree.nodes[index].type not in containers.SEQUENCES and not is_plain(live):
            # Of what only some ranks had, such as a stage's layers, the live dict says which
            # are this rank's now. Mere data does not move: each rank gets its own back.
            partial = {k for k, i in everything.items() if _is_partial(tree, i)}
            arrived = (partial & live.children.keys()) - keys.keys()
            moved = any(of_module or not is_data(live.children[k]) for k in arrived)
            guided = moved or (not tree.holds(index) and self._world_size > 1)
            if guided:
                keys = {
                    k: i for k, i in everything.items() if k in live.children or k not in partial
                }
                self.findings.passed_over.update(everything[k] for k in partial - keys.keys())
        items = [(key, self.loose(live.children.get(key), i, of_module)) for key, i in keys.items()]
        for key, child in live.children.items():
            if key not in keys and not is_data(child):
                self._absent.append((join_path([tree.path(index), key]), child))
                items.append((key, child.value))
        classes: containers.Classes = {}
        containers.split(live.value, classes)
        decoder = self._decoder_with(classes)
        built = tree.assemble(index, items, decoder)
        self._note_lacking(decoder, index)
        return built

    def _loose_tensor(self, live: Dense | None, index: int, of_module: bool) -> Any:
        node = self.tree.nodes[index]
        if live and not is_data(live):
            self.targets.lend(live.piece, index)
            return self._in_place(live, index)
        views = live.piece.views if live else ()
        if live and of_module and pieces.DTYPE_NAMES[live.piece.dtype] != node.type:
            self.targets.cast(index, live.piece.dtype)
        if live and views and (self._refilling or views[0].nbytes >= _LEAST_REUSED_BYTES):
            piece = live.piece
            fits = (pieces.DTYPE_NAMES[piece.dtype], piece.shape) == (node.type, node.detail)
            fits &= live.flags & NUMPY == node.flags & NUMPY and not views[0].requires_grad
            # An array that torch could not view was copied, and filling the copy is of no use.
            fits &= not live.flags & NUMPY or live.value.ctypes.data == views[0].data_ptr()
            if fits and self.targets.will_hold(piece, index):
                return live.value
            fits &= self._refilling or of_module or owns_its_memory(live)
            if fits and (node.tie < 0 or self._refilling) and self.targets.is_spare(piece):
                self.targets.reuse(piece, index)
                self.targets.lend(piece, index)
                return live.value
        if node.flags & SHARDED and self._world_size > 1:
            self._gathered.append(self.tree.path(index))
        if node.flags & NUMPY:
            return self.targets.fresh(index, torch.device("cpu")).numpy()
        tensor = self.targets.fresh(index, views[0].device if views else None)
        if node.flags & PARAMETER and not live and node.tie < 0:
            return torch.nn.Parameter(tensor, tensor.is_floating_point())
        return tensor

    def _optimizer(self, live: Optim, index: int) -> Any:
        saved = None
        if self.tree.nodes[index].kind == CONTAINER:
            saved = saved_optimizers.read(self.tree, index, self.decoder)
        if saved is None:
            return self._mismatch(live, index, "is an optimizer")
        if foreign := settings_of_another_kind(live, saved):
            self.findings.mismatched[self.tree.path(index)] = foreign
            return live.value
        restore = OptimizerRestore(self, live, index, saved)
        self._optimizers[tuple(id(member.optimizer) for member in live.members)] = restore
        numbered = [restore.numbered(member) for member in live.members]
        return numbered if live.value is None else numbered[0]

    def warnings(self) -> list[str]:
        found = self._unsaved + self.tree.warnings() + self.targets.warnings()
        self._note_lacking(self.decoder, 0)  # In optimizers and schedulers.
        if self._left:
            found.append(
                f"Not restored, and left as it was: {some(self._left)}. It is each rank's own, "
                f"saved by {self._left_by} ranks, and this job has {self._world_size}."
            )
        if halves := [it.path for it in self._optimizers.values() if it.is_half_restored()]:
            found.append(
                f"The tensors of {some(halves)} were filled in place, and then its object did not "
                "load it. For a fresh optimizer, clear its `state`."
            )
        if self._gathered:
            found.append(
                f"{some(self._gathered)} was sharded, and is restored whole because the state has "
                "no sharded tensor there. Create one before restoring."
            )
        if self._lacking:
            names = some(f"{path} ({kinds})" for path, kinds in self._lacking.items())
            found.append(
                f"Restored as plain data, because no class is imported by name: {names}. "
                "Put an instance of the class in the state before restoring."
            )
        return found


def _is_partial(tree: SavedTree, index: int) -> bool:
    holders = sum(tree.nodes[variant].holders for variant in tree.variants(index))
    return holders != tree.nodes[tree.nodes[index].parent].holders


def _matters(live: Live) -> bool:
    """A rank with no element of a tensor leaves it to the others to miss it."""
    return not (isinstance(live, Dense) and live.piece.sharded and not live.piece.views)
