"""What `rename=`, and `only=` in a restore, do to a manifest. No byte is read for it.

A rule sees the path of each *unit*: a leaf, or a container that moves as one, such as an optimizer.
The containers around the units are then made anew, each of the kind that was there before.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep.common.schema import CONTAINER, PER_RANK, TENSOR, Entry, Key, Manifest, join_path
from shardkeep.errors import UsageError, some
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.names import without_wrappers
from shardkeep.state.optimizers import saved
from shardkeep.state.values import containers
from shardkeep.state.values.decoding import Decoder

Rename = Mapping[str, str | None] | Callable[[str], str | None] | None
Chain = tuple[Key, ...]
Rule = Callable[[Sequence[str]], list[str | None]]
"""From all the units' paths to their new ones. None drops a unit."""


class _Index:
    """Finds the paths that have some beginning, without a look at the others."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._sorted = sorted((path, at) for at, path in enumerate(paths))

    def under(self, start: str) -> Iterator[tuple[str, int]]:
        for place in range(bisect.bisect_left(self._sorted, (start, 0)), len(self._sorted)):
            if not self._sorted[place][0].startswith(start):
                return
            yield self._sorted[place]

    def has(self, start: str) -> bool:
        return any(self.under(start))


def rule_for(rename: Rename, within: str | None = None) -> Rule | None:
    """`within` is the one path of `only=`, below which a dict's rules may begin too."""
    if rename is None:
        return None
    if not isinstance(rename, Mapping):
        if not callable(rename):
            raise UsageError(f"`rename` must be a dict or a function, not {rename!r}.")
        return lambda paths: [_checked(path, rename(path)) for path in paths]
    given = {old: _checked(old, new) for old, new in rename.items()}

    def by_beginnings(paths: Sequence[str]) -> list[str | None]:
        rules: dict[str, str | None] = {}
        index = _Index(paths)
        for old, new in given.items():
            starts = ("", f"{within}/", f"{within}.") if within else ("",)
            start = next((s for s in starts if index.has(s + old)), None)
            if start is None:
                raise UsageError(
                    f"The rule for {old!r} in `rename` matches nothing. Nothing was changed. "
                    f"It must begin a saved path, such as {some(_nearest(old, paths), 3)}."
                )
            rules[start + old] = None if new is None else start + new
        lengths = sorted(set(map(len, rules)), reverse=True)

        def renamed(path: str) -> str | None:
            old = next((path[:n] for n in lengths if path[:n] in rules), None)
            if old is None:
                return path
            return None if (new := rules[old]) is None else new + path[len(old) :]

        return list(map(renamed, paths))

    return by_beginnings if given else None


def _checked(old: Any, new: Any) -> str | None:
    if not (isinstance(old, str) and isinstance(new, str | None)):
        raise UsageError(f"`rename` turns a str into a str or None, not {old!r} into {new!r}.")
    return new


def _nearest(old: str, paths: Sequence[str]) -> Sequence[str]:
    return [path for path in paths if old in path] or paths


def selecting(wanted: Sequence[str], *, unwraps: bool) -> Rule:
    """The rule for `only=`: one path that is taken out of its containers, or several that stay."""

    def select(paths: Sequence[str]) -> list[str | None]:
        new: list[str | None] = [None] * len(paths)
        index = _Index(paths)
        for start in (it.removesuffix("/") for it in wanted):
            whole = [it for it in itertools.islice(index.under(start), 2) if it[0] == start]
            found = [*whole, *index.under(start + "/")] or list(index.under(start + "."))
            if not found:
                raise _absent(start, paths)
            for path, at in found:
                new[at] = path[len(start) + 1 :] if unwraps else path
        return new

    return select


def _absent(start: str, paths: Sequence[str]) -> UsageError:
    if whole := next((path for path in paths if start.startswith(path + "/")), None):
        return UsageError(f"{whole} is restored only as one. Ask for all of it, or use `load`.")
    tops = dict.fromkeys(path.partition("/")[0] for path in paths)
    return UsageError(f"There is no {start}. The checkpoint has {some(tops, 20)}.")


def _is_optimizer(inside: dict[Key, int]) -> bool:
    return {"state", "param_groups"} <= inside.keys() or saved.is_flat(inside)


class _Unit(NamedTuple):
    chain: Chain
    above: tuple[int, ...]
    """The containers that it lies in, from the root on."""
    entry: int


def _units(tree: ManifestTree, chain: Chain = (), above: tuple[int, ...] = (0,)) -> Iterator[_Unit]:
    for key, index in tree.children(above[-1]).items():
        entry, inside = tree.entries[index], tree.children(index)
        if key == containers.METADATA:
            continue
        is_one = _is_optimizer(inside) or entry.flags & PER_RANK or tree.is_composite(index)
        if is_one or not inside or len(tree.variants(index)) > 1:
            yield _Unit((*chain, key), above, index)
        else:
            yield from _units(tree, (*chain, key), (*above, index))


def _chain_for(path: str, old: Chain) -> Chain:
    """The keys of a new path. Those at either end that it shares keep their types and slashes."""
    head, tail, keys = list[Key](), list[Key](), list(old)
    while len(keys) > 1 and path.startswith(start := join_path(keys[:1]) + "/"):
        path, head = path[len(start) :], [*head, keys.pop(0)]
    while keys and f"/{path}".endswith(end := "/" + join_path(keys[-1:])) and path:
        path, tail = f"/{path}"[1 : -len(end) or None], [keys.pop(), *tail]
    if len(keys) == 1 and path.count("/") == str(keys[0]).count("/") > 0:
        return (*head, path, *tail)
    return (*head, *filter(None, path.split("/")), *tail)


def _clash(one: str, two: str, path: str) -> UsageError:
    return UsageError(
        f"`rename` gives both {one} and {two} the path {path}. Nothing was changed. Drop one of "
        "them with None."
    )


class Renamed:
    """A manifest with the new names, and where each of its units came from."""

    def __init__(self, tree: ManifestTree, rule: Rule, *, drops_state: bool) -> None:
        self._tree = tree
        self._drops_state = drops_state
        self.origins: list[int | None] = []
        """For each node, the one that it was; None for a container that was made anew."""
        self._nodes: list[Entry] = []
        self._places: dict[Chain, int] = {}
        self._holds: dict[int, str] = {}
        """For each new container and unit, the saved path that put it there."""
        self._likes: dict[int, int] = {}
        self._versions: dict[int, dict[str, bytes]] = defaultdict(dict)
        self._old_versions: dict[int, dict[str, bytes]] = {}
        self._chains: dict[Chain, Chain] = {}
        self._shorts: dict[str, set[str | None]] = defaultdict(set)

        units = list(_units(tree))
        paths = [join_path(unit.chain) for unit in units]
        self._paths = dict(zip(paths, new_paths := rule(paths), strict=True))
        kept = [(u, p) for u, p in zip(units, new_paths, strict=True) if p is not None]
        self._originals = {u.chain[:n]: at for u in units for n, at in enumerate(u.above)}
        self._known = {*self._originals, *(unit.chain for unit in units)}
        self._optimizers = [u for u, _ in kept if _is_optimizer(tree.children(u.entry))]
        self._tensors = [p for u, p in kept if tree.entries[u.entry].kind == TENSOR]
        self._owners: dict[str, list[Chain]] = defaultdict(list)
        """For each short name, the units that have it and are kept."""
        sources: dict[str, str] = {}
        moves = []
        for unit, new in kept:
            if sources.setdefault(new, path := join_path(unit.chain)) != path:
                raise _clash(sources[new], path, new)
            moves.append(
                (unit, unit.chain if new == path else self._typed(_chain_for(new, unit.chain)))
            )
        self._begin(self._in_order(moves))
        for unit, target in zip(units, new_paths, strict=True):
            short = None if target is None else target.rpartition("/")[2]
            for name in {str(unit.chain[-1]), without_wrappers(str(unit.chain[-1]))}:
                self._shorts[name].add(name if short == str(unit.chain[-1]) else short)
                self._owners[name] += [] if target is None else [unit.chain]
        self._finish()
        self.manifest = Manifest(tree.world_size, self._nodes, tree.source.manifest.layouts)

    def _add(self, entry: Entry, origin: int | None) -> int:
        self._nodes.append(entry)
        self.origins.append(origin)
        return len(self._nodes) - 1

    def _in_order(self, moves: list[tuple[_Unit, Chain]]) -> list[tuple[_Unit, Chain]]:
        """Entries keep their order, except that a sequence has its items by their new positions."""
        entries, ranks = self._tree.entries, dict[Chain, int]()
        sequences = {
            chain
            for chain, at in self._originals.items()
            if entries[at].type in (*containers.SEQUENCES, "namedtuple")
        }

        def rank(chain: Chain) -> int:
            if type(key := chain[-1]) is int and chain[:-1] in sequences:
                return key
            return ranks.setdefault(chain, len(ranks))

        if not sequences:
            return moves
        return sorted(moves, key=lambda it: [rank(it[1][: n + 1]) for n in range(len(it[1]))])

    def _begin(self, moves: list[tuple[_Unit, Chain]]) -> None:
        old = self._tree.entries
        if bare := [unit for unit, chain in moves if not chain]:
            if len(moves) > 1 or old[bare[0].entry].kind != CONTAINER:
                raise UsageError(
                    f"{join_path(bare[0].chain)} would be the whole state, which must be a dict. "
                    "Give it a name with `rename=`, or read it with `load`."
                )
            self._add(old[bare[0].entry]._replace(parent=-1, key=""), bare[0].entry)
            return
        tops = {u.above[-len(chain)] if len(chain) <= len(u.above) else 0 for u, chain in moves}
        self._likes[0] = like = tops.pop() if len(tops) == 1 else 0
        self._places[()] = self._add(old[like]._replace(parent=-1, key=""), None)
        for unit, chain in moves:
            self._place(unit, chain)

    def _place(self, unit: _Unit, chain: Chain) -> None:
        old, path, parent = self._tree.entries, join_path(unit.chain), 0
        holders = sum(old[at].holders for at in self._tree.variants(unit.entry))
        for depth, key in enumerate(chain, 1):
            self._nodes[parent] = self._nodes[parent]._replace(
                holders=self._nodes[parent].holders | holders
            )
            known = self._places.get(chain[:depth])
            if known is not None and (depth == len(chain) or known not in self._likes):
                raise _clash(self._holds[known], path, join_path(chain[:depth]))
            if depth == len(chain):
                for at in self._tree.variants(unit.entry):
                    known = self._add(old[at]._replace(parent=parent, key=key), at)
            elif known is None:
                height = len(chain) - depth
                aligned = unit.above[-height] if height <= len(unit.above) else None
                like = aligned or self._originals.get(chain[:depth])
                made = Entry(parent, key, CONTAINER, "dict", holders=0)
                made = made if like is None else old[like]._replace(parent=parent, key=key)
                known = self._add(made, None)
                self._likes[known] = -1 if like is None else like
            assert known is not None
            self._places[chain[:depth]], above = known, parent
            self._holds.setdefault(parent := known, path)
        self._chains[unit.chain] = chain
        if old[at := unit.above[-1]].type == "OrderedDict" and chain[-1] != unit.chain[-1]:
            if at not in self._old_versions:
                self._old_versions[at] = dict(old[at].detail)
            was, now = (str(it[-1]).rpartition(".")[0] for it in (unit.chain, chain))
            if was in self._old_versions[at]:
                self._versions[above][now] = self._old_versions[at][was]

    def _typed(self, chain: Chain) -> Chain:
        """A key that a rule has spelled is an int if the container there has such a key."""
        for depth, key in enumerate(chain):
            if type(key) is str and key.isascii() and key.isdigit() and len(key) < 19:
                other = (*chain[:depth], int(key))
                if other in self._known and chain[: depth + 1] not in self._known:
                    chain = (*other, *chain[depth + 1 :])
        return chain

    def _finish(self) -> None:
        """Add what lies inside the units, and mend what refers to other nodes."""
        old, entries = self._tree.entries, self._nodes
        for new, like in self._likes.items():
            if (extra := self._tree.child(like, containers.METADATA)) is not None and like >= 0:
                self._add(old[extra]._replace(parent=new), extra)
        new_of = {origin: new for new, origin in enumerate(self.origins) if origin is not None}
        inside = set(new_of.values())
        for index, entry in enumerate(old):
            if index not in new_of and new_of.get(entry.parent) in inside:
                new_of[index] = self._add(entry._replace(parent=new_of[entry.parent]), index)
                inside.add(new_of[index])
        keys = defaultdict(set)
        for new, entry in enumerate(entries):
            keys[entry.parent].add(entry.key)
            if entry.tie >= 0 and entry.tie in new_of:
                entries[new] = entry._replace(tie=new_of[entry.tie])
            elif entry.tie >= 0:  # The node that has its bytes was dropped, so it takes them over.
                new_of[entry.tie], self.origins[new] = new, entry.tie
                entries[new] = old[entry.tie]._replace(parent=entry.parent, key=entry.key)
        for new in self._likes:
            entries[new] = self._mended(entries[new], keys[new], self._versions[new])

    def _mended(self, entry: Entry, keys: set[Key], versions: dict[str, bytes]) -> Entry:
        if entry.type == "OrderedDict":
            return entry._replace(detail=tuple((dict(entry.detail) | versions).items()))
        if entry.type == "dict":  # A scheduler has the path of its optimizer there.
            return entry._replace(detail=self._chains.get(entry.detail, ()))
        if entry.type in containers.SEQUENCES and keys != set(range(len(keys))):
            return entry._replace(type="dict", detail=())
        return entry

    def parameter_name(self, name: str, *, is_path: bool) -> str | None:
        """`Source.parameter_name`. A short name that several models have follows the one moved."""
        found = {self._paths.get(name, name)} if is_path else self._shorts.get(name, {name})
        moved = found - {name, None}
        if len(found - {None}) > 1 and self._could_stray(name, moved):
            raise UsageError(
                f"`rename` treats {some(list(map(join_path, self._owners[name])))} differently, "
                f"and an optimizer's saved state says only {name}, not of which. Nothing was "
                "changed. Rename them alike, or take one model and its optimizer at a time and "
                "drop the others with None."
            )
        if len(moved) == 1:
            return moved.pop()
        return None if found == {None} and self._drops_state else name

    def _could_stray(self, name: str, moved: set[str | None]) -> bool:
        """Whether the state of a model that keeps this name could follow one that does not.

        Our own optimizers have whole paths. A name that the model lacks is a mismatch anyway.
        """
        if all(
            self._tree.entries[it.entry].type == containers.OPTIMIZER for it in self._optimizers
        ):
            return False
        taken = any(new in self._shorts.get(new or "", ()) for new in moved)
        return len(self._optimizers) > 1 or len(moved) > 1 or taken

    def numbered_optimizers(self, *, exports: bool) -> list[Chain]:
        """Those whose state goes by position, if the rule makes tensors trade places.

        An export numbers every optimizer, and torch then takes no notice of its names. Nor can
        state follow a name that no entry has, such as one that begins at a submodule.
        """
        places = {path: at for at, path in enumerate(self._paths)}
        last: dict[str, int] = {}
        for new in filter(places.__contains__, self._tensors):
            if last.get(parent := new.rpartition("/")[0], -1) > places[new]:
                break
            last[parent] = places[new]
        else:
            return []

        def is_numbered(unit: _Unit) -> bool:
            found = saved.read(self._tree, unit.entry, Decoder())
            listed = [it for group in found.groups for it in group.parameters] if found else []
            if found and found.is_ours:
                return exports
            return any(
                (exports and type(it.key) is int) or (it.label or it.key) not in self._shorts
                for it in listed
            )

        return [self._chains[it.chain] for it in filter(is_numbered, self._optimizers)]
