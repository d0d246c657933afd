"""The round that ends the match: what each rank has found, and what that comes to for the job."""

from __future__ import annotations

import difflib
import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkeep.common.schema import Source, path_of
from shardkeep.errors import UsageError, some
from shardkeep.restoring.sources import RenamedSource
from shardkeep.state.restore.match import Match

_MOST_REMEDIES = 3
_STORED_GROUP = re.compile(r"(?<=param_groups/)(\d+)-\d+-[^/]+")
"""The key under which a parameter group is stored. It begins with the group's position."""
_WITHHELD_HINT = (
    "A sharded module's loading code is not given tensors under other names, because every rank "
    "would have to read the whole of them. Map or drop them with `rename=`."
)


class Masks(NamedTuple):
    """Sets of entries, as they are numbered before any renaming, which may differ between ranks."""

    taken: bytes
    passed_over: bytes
    has_live_key: bytes
    undecided: bytes
    withheld: bytes


class RankComparison(NamedTuple):
    """One rank's findings."""

    missing: Sequence[str]
    mismatched: Sequence[tuple[str, tuple[str, str]]]
    hints: Sequence[tuple[str, bool]]
    inexact: Sequence[str]
    remedies: Sequence[str]
    given_paths: Sequence[tuple[str, str, bool]]
    seeding: Sequence[tuple[str, int]]
    """See `Resharder.seeding`."""
    loads: Sequence[str]
    """The objects that it will load, in its own order."""
    fills: bool
    """Whether anything of it will be restored."""
    masks: Masks


class Unrestored(NamedTuple):
    """The paths that a restore with `strict=False` lists in the `Checkpoint` that it returns."""

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    mismatched: tuple[str, ...]


def reported(mine: Match) -> Unrestored:
    """What this rank's custom loading code has not taken."""
    report = mine.report
    unexpected = (*report.unexpected, *report.unused)
    return Unrestored(tuple(report.missing), unexpected, tuple(report.mismatched))


def union(results: Iterable[Unrestored]) -> Unrestored:
    """Each path once, in the order in which it first occurs."""
    by_field = zip(*results, strict=True)
    return Unrestored(*(tuple(dict.fromkeys(itertools.chain(*paths))) for paths in by_field))


class Differences(NamedTuple):
    """How the whole job's state and the checkpoint differ, and what the ranks must do alike."""

    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    mismatched: Sequence[tuple[str, tuple[str, str]]]
    inexact: Sequence[str]
    """Sentences on what fits, but would not come back exactly."""
    fills: bool
    hint: str
    """What to do about the differences."""
    is_excusable: bool
    """Whether `strict=False` may go on. If not, there is a hint."""
    order: Sequence[str]
    """In which to load the objects; empty if every rank has that order anyway."""
    elsewhere: bytes | None
    """Of the entries that some rank is undecided on, those that other ranks' objects have."""
    first_alike: Sequence[tuple[str, Sequence[int]]]
    """For each generator that is resharded, and each rank, the lowest rank that is seeded alike."""
    takes_all: bool
    """Whether the job reads every entry of the checkpoint."""

    def unrestored(self) -> Unrestored:
        mismatched = tuple(path for path, _ in self.mismatched)
        return Unrestored(self.missing, self.unexpected, mismatched)


def _original(source: Source) -> Source:
    return _original(source.inner) if isinstance(source, RenamedSource) else source


def _origin(source: Source, index: int | None) -> int | None:
    while isinstance(source, RenamedSource) and index is not None:
        index = source.origins[index]
        source = source.inner
    return index


def _origins(mine: Match, indexes: Iterable[int], *, descend: bool) -> Iterator[int]:
    """A container that renaming has made stands for nothing; with `descend`, for its items."""
    for index in mine.tree.in_manifest(indexes):
        if (origin := _origin(mine.tree.source, index)) is not None:
            yield origin
        elif descend:
            yield from _origins(mine, mine.tree.children(index).values(), descend=True)


def of_rank(mine: Match) -> RankComparison:
    source, found = mine.tree.source, mine.mismatches
    is_as_saved = _original(source) is source and len(mine.tree.entries) == len(
        source.manifest.entries
    )

    def mask(indexes: Iterable[int], *, descend: bool = True) -> bytes:
        bits = np.zeros(len(_original(source).manifest.entries), dtype=bool)
        bits[list(indexes if is_as_saved else _origins(mine, indexes, descend=descend))] = True
        return np.packbits(bits).tobytes()

    undecided = (index for _, _, index in mine.undecided)
    masks = Masks(
        taken=mask(found.taken, descend=False),
        passed_over=mask(found.passed_over),
        has_live_key=mask(found.has_live_key),
        undecided=mask(undecided),
        withheld=mask(found.withheld),
    )
    fills = any(not mine.tree.children(i) or mine.tree.is_subclass(i) for i in found.taken)
    refusals = mine.refusals()
    return RankComparison(
        missing=found.missing,
        mismatched=list(found.mismatched.items()),
        hints=found.hints,
        inexact=[problem for problem, _ in refusals],
        remedies=list(dict.fromkeys([*found.remedies.values(), *(it for _, it in refusals)])),
        given_paths=mine.given_paths(),
        seeding=list(mine.resharder.seeding.items()),
        loads=mine.changes.loads,
        fills=fills,
        masks=masks,
    )


def _members(mask: Any) -> list[int]:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8))).tolist()


def compare(mine: Match, ranks: Sequence[RankComparison]) -> Differences:
    """An entry is unexpected only if no rank takes it: pipeline stages pass over each other's."""
    _require_matches(mine, [given for it in ranks for given in it.given_paths])
    taken, passed_over, has_live_key, undecided, withheld = (
        functools.reduce(operator.or_, (np.frombuffer(mask, np.uint8) for mask in masks))
        for masks in zip(*(it.masks for it in ranks), strict=True)
    )
    missing = tuple(dict.fromkeys(path for it in ranks for path in it.missing))
    fills = any(it.fills for it in ranks)
    hints = [hint for it in ranks for hint in it.hints] if missing else []
    hint, has_remedy = max(hints, key=operator.itemgetter(1), default=("", False))
    is_excusable = not hint or (fills and not has_remedy)
    unexpected = passed_over & ~taken
    if not hint and (unexpected & withheld).any():
        hint = _WITHHELD_HINT
    remedies = dict.fromkeys(remedy for it in ranks for remedy in it.remedies)
    order = list(dict.fromkeys(path for it in ranks for path in it.loads))
    return Differences(
        missing=missing,
        unexpected=tuple(dict.fromkeys(_paths(mine, _members(unexpected)))),
        mismatched=list(dict(item for it in reversed(ranks) for item in it.mismatched).items()),
        inexact=next((it.inexact for it in ranks if it.inexact), ()),
        fills=fills,
        hint=" ".join([hint, *list(remedies)[:_MOST_REMEDIES]]).strip(),
        is_excusable=is_excusable,
        order=order if len({tuple(it.loads) for it in ranks}) > 1 else (),
        elsewhere=(undecided & has_live_key).tobytes() if undecided.any() else None,
        first_alike=_first_alike([dict(it.seeding) for it in ranks]),
        takes_all=_takes_all(mine, np.unpackbits(taken)),
    )


def _require_matches(mine: Match, given: Sequence[tuple[str, str, bool]]) -> None:
    """A path need match on one rank only, as a pipeline stage's does."""
    matched = {(option, path) for option, path, is_matched in given if is_matched}
    for option, path, _ in given:
        if (option, path) not in matched:
            stored = map(mine.tree.path, range(1, len(mine.tree.entries)))
            saved = {_STORED_GROUP.sub(r"\1", it) for it in stored}
            similar = difflib.get_close_matches(path, saved, cutoff=0)
            raise UsageError(
                f"The path {path!r} in `{option}` matches nothing in the state or the checkpoint. "
                f"Nothing was changed. The nearest saved paths are {some(similar)}."
            )


def _first_alike(seedings: Sequence[dict[str, int]]) -> list[tuple[str, list[int]]]:
    result = []
    for name in dict.fromkeys(itertools.chain(*seedings)):
        first: dict[int | None, int] = {}
        lowest = [first.setdefault(it.get(name), rank) for rank, it in enumerate(seedings)]
        result.append((name, lowest))
    return result


def _takes_all(mine: Match, taken: Any) -> bool:
    is_part = isinstance(mine.tree.source, RenamedSource) or mine.leaves_out_entries
    return not is_part and bool(
        taken[list(mine.tree.in_manifest(mine.tree.children(0).values()))].all()
    )


def _paths(mine: Match, origins: list[int]) -> Iterator[str]:
    """Their new paths, if this rank has them."""
    source = mine.tree.source
    new = {_origin(source, i): i for i in range(len(source.manifest.entries))} if origins else {}
    for origin in origins:
        yield (
            mine.tree.path(new[origin])
            if origin in new
            else path_of(_original(source).manifest.entries, origin)
        )


def settle(mine: Match, differences: Differences) -> None:
    elsewhere = set(_members(differences.elsewhere))
    undecided = (index for _, _, index in mine.undecided)
    mine.settle({i for i in undecided if elsewhere.issuperset(_origins(mine, [i], descend=True))})


def explain(where: str, differences: Differences) -> str:
    sentences = []
    if differences.mismatched:
        (path, (there, here)), *others = differences.mismatched
        more = f" (and {len(others)} more: {some(path for path, _ in others)})" if others else ""
        sentences.append(f"{path} {there} in {where} but {here} here{more}.")
    if differences.missing:
        sentences.append(f"Missing from {where}: {some(differences.missing, 10)}.")
    if differences.unexpected:
        sentences.append(f"Unexpected in {where}: {some(differences.unexpected, 10)}.")
    return " ".join([*sentences, *differences.inexact])
