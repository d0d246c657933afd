"""What `rename=` means: the new path of each entry, and the new names inside stored optimizers."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardkeep.common import signals
from shardkeep.common.schema import TENSOR
from shardkeep.errors import UsageError, some
from shardkeep.formats.selection import is_optimizer, leads_inside
from shardkeep.restoring.renamed_manifest import Unit, units_of
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.names import without_wrappers
from shardkeep.state.optimizers import saved
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None


@dataclass(frozen=True)
class Rule:
    """A validated `rename=`."""

    new_paths: Callable[[Sequence[str]], list[str | None]]
    """Maps the paths of all units to their new paths. None drops a unit."""
    prefixes: Sequence[str] = ()
    """The old paths that a dict may mean. These may lead inside a unit."""


class Moves(NamedTuple):
    """What a `rename=` or an `only=` does to a manifest."""

    units: list[tuple[Unit, str | None]]
    dropped_state: set[int]
    """The entries in optimizers' `state` that are dropped."""
    state_names: dict[str, str]
    """The new names of the parameters whose state a rule names."""


def moves_of(tree: ManifestTree, rule: Rule) -> Moves:
    """Apply the rule. A dict's paths may lead into a `PerRank`, and to a parameter's state."""
    opened: set[int] = set()
    while True:
        units = units_of(tree, opened)
        entered = [unit for unit in units if _is_entered(tree, unit, rule.prefixes)]
        optimizers = [unit for unit in entered if is_optimizer(tree.children(unit.entry))]
        if len(optimizers) == len(entered):
            break
        opened.update(unit.entry for unit in entered if unit not in optimizers)
    states = [
        (unit, key, index)
        for unit in optimizers
        for key, index in tree.children(tree.child(unit.entry, "state") or -2).items()
    ]
    paths = [unit.path for unit in units]
    new_paths = rule.new_paths([*paths, *(f"{unit.path}/state/{key!s}" for unit, key, _ in states)])
    moves = Moves(list(zip(units, new_paths, strict=False)), set(), {})
    new_path_of = dict(zip(paths, new_paths, strict=False))
    for (unit, key, index), path in zip(states, new_paths[len(units) :], strict=True):
        prefix = f"{new_path_of[unit.path]}/state/"
        if path is None:
            moves.dropped_state.update(tree.variants(index))
        elif path != f"{prefix}{key!s}":
            if not (isinstance(key, str) and path.startswith(prefix)):
                raise UsageError(
                    f"`rename` cannot make {path} of {unit.path}/state/{key!s}. State may only be "
                    "dropped, or go by name to another parameter of its optimizer."
                )
            moves.state_names[key] = path.removeprefix(prefix)
    return moves


def _is_entered(tree: ManifestTree, unit: Unit, prefixes: Sequence[str]) -> bool:
    if not tree.children(unit.entry):
        return False
    start = f"{unit.path}/"
    inner = [it.removeprefix(start) for it in prefixes if it.startswith(start) and it != start]
    return bool(inner) and leads_inside(tree, unit.entry, inner, is_export=False)


def rule_for(rename: Rename, within: str | None = None) -> Rule | None:
    """Validate `rename=`. Its prefixes may also begin below `within`, the one path of `only=`."""
    if rename is None:
        return None
    if isinstance(rename, Mapping):
        prefixes = {old: _checked(old, new) for old, new in rename.items()}
        olds = [base + old for old in prefixes for base in _bases(within)]
        return Rule(functools.partial(_replace_prefixes, prefixes, within), olds) if olds else None
    if callable(rename):
        return Rule(functools.partial(_call_on_each, rename))
    raise UsageError(f"`rename` must be a dict or a function, not {rename!r}.")


def _checked(old: Any, new: Any) -> str | None:
    if not (isinstance(old, str) and isinstance(new, str | None)):
        raise UsageError(f"`rename` turns a str into a str or None, not {old!r} into {new!r}.")
    return new


def _call_on_each(rename: Callable[[str], str | None], paths: Sequence[str]) -> list[str | None]:
    with signals.interruptible():
        return [_checked(path, rename(path)) for path in paths]


def _bases(within: str | None) -> tuple[str, ...]:
    return ("", f"{within}/", f"{within}.") if within else ("",)


def _replace_prefixes(
    given: dict[str, str | None], within: str | None, paths: Sequence[str]
) -> list[str | None]:
    """Replace the longest matching prefix of each path."""
    ordered = sorted(paths)
    bases = _bases(within)
    prefixes: dict[str, str | None] = {}
    for old, new in given.items():
        base = next((base for base in bases if _begins_any(base + old, ordered)), None)
        if base is None:
            similar = [path for path in paths if old in path] or paths
            raise UsageError(
                f"The rule for {old!r} in `rename` matches nothing. Nothing was changed. "
                f"It must begin a saved path, such as {some(similar, 3)}."
            )
        prefixes[base + old] = None if new is None else base + new
    lengths = sorted(set(map(len, prefixes)), reverse=True)
    renamed: list[str | None] = []
    for path in paths:
        prefix = next((path[:n] for n in lengths if path[:n] in prefixes), None)
        if prefix is None:
            renamed.append(path)
        elif (replacement := prefixes[prefix]) is None:
            renamed.append(None)
        else:
            renamed.append(replacement + path[len(prefix) :])
    return renamed


def _begins_any(prefix: str, sorted_paths: Sequence[str]) -> bool:
    at = bisect.bisect_left(sorted_paths, prefix)
    return at < len(sorted_paths) and sorted_paths[at].startswith(prefix)


class ParameterRenames:
    """Lets an optimizer's stored state follow its parameters to their new names.

    Our own optimizers name a parameter by its full path, such as `model/head.weight`. Other tools
    use a short name, such as `head.weight`, which several models may have in common.
    """

    def __init__(self, tree: ManifestTree, change: Moves, *, drops_state: bool) -> None:
        """With `drops_state`, a parameter that is dropped leaves its optimizer too."""
        moves = change.units
        self._tree = tree
        self._state_names = change.state_names
        self._drops_state = drops_state
        self._new_paths = {unit.path: path for unit, path in moves}
        self._kept = [(unit, path) for unit, path in moves if path is not None]
        self._optimizers = [
            unit for unit, _ in self._kept if is_optimizer(tree.children(unit.entry))
        ]
        self._new_names: dict[str, set[str | None]] = defaultdict(set)
        """For each short name, what it has become in each of the units that had it."""
        self._owners: dict[str, list[str]] = defaultdict(list)
        """For each short name, the old paths of the units that had it and are kept."""
        for unit, path in moves:
            old = str(unit.keys[-1])
            new = None if path is None else path.rpartition("/")[2]
            for name in {old, without_wrappers(old)}:
                self._new_names[name].add(name if new == old else new)
                if path is not None:
                    self._owners[name].append(unit.path)

    def new_name(self, name: str, *, is_path: bool) -> str | None:
        """See `Source.parameter_name`. Of several models with a name, state follows the renamed."""
        if name in self._state_names:
            return self._state_names[name]
        if is_path:
            candidates = {self._new_paths.get(name, name)}
        else:
            candidates = self._new_names.get(name, {name})
        changed = candidates - {name, None}
        if len(candidates - {None}) > 1 and self._is_ambiguous(changed):
            raise UsageError(
                f"`rename` treats {some(self._owners[name])} differently, "
                f"and an optimizer's saved state says only {name}, not of which. Nothing was "
                "changed. Rename them alike, or take one model and its optimizer at a time and "
                "drop the others with None."
            )
        if len(changed) == 1:
            return changed.pop()
        return None if candidates == {None} and self._drops_state else name

    def _is_ambiguous(self, changed: set[str | None]) -> bool:
        """Whether one model's state could silently follow another model's parameter.

        That cannot happen with our own optimizers, which have full paths. Nor is it silent if the
        new name is one that the optimizer's model lacks, because that is reported as a mismatch.
        """
        entries = self._tree.entries
        if all(entries[unit.entry].type == containers.OPTIMIZER for unit in self._optimizers):
            return False
        is_in_use = any(new in self._new_names.get(new or "", ()) for new in changed)
        return len(self._optimizers) > 1 or len(changed) > 1 or is_in_use

    def optimizers_out_of_order(self, *, for_export: bool) -> list[Unit]:
        """If tensors have traded places, the optimizers whose state cannot follow them."""
        if not self._reorders_tensors():
            return []
        return [unit for unit in self._optimizers if self._goes_by_position(unit, for_export)]

    def _reorders_tensors(self) -> bool:
        old_position = {path: at for at, path in enumerate(self._new_paths)}
        last_in: dict[str, int] = {}
        for unit, path in self._kept:
            if self._tree.entries[unit.entry].kind == TENSOR and path in old_position:
                parent = path.rpartition("/")[0]
                if last_in.get(parent, -1) > old_position[path]:
                    return True
                last_in[parent] = old_position[path]
        return False

    def _goes_by_position(self, unit: Unit, for_export: bool) -> bool:
        """An export numbers the parameters, and torch ignores their names when it loads that.

        State also cannot follow a name that no entry has, such as one relative to a submodule.
        """
        optimizer = saved.read(self._tree, unit.entry, Decoder())
        if optimizer is None:
            return False
        if optimizer.is_ours:
            return for_export
        return any(
            (for_export and type(parameter.key) is int)
            or (parameter.label or parameter.key) not in self._new_names
            for group in optimizer.groups
            for parameter in group.parameters
        )
