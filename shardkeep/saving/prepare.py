"""The first part of the pause: capture the state, and agree on who writes which part of it."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardkeep.common import devices, records
from shardkeep.common.schema import WriteBatch, WriteItem
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator import plan, planner
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.commit_record import Proposal
from shardkeep.coordinator.planner import Digests, SaveRequest, StateDescription
from shardkeep.coordinator.session import Session
from shardkeep.coordinator.watchlist import Watchlist
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.write import fingerprint
from shardkeep.state.buffer_fingerprints import fingerprints_of
from shardkeep.state.capture import capture
from shardkeep.state.snapshot import (
    CopyList,
    Description,
    Snapshot,
    Structure,
    copy_list,
    describe,
    items_of,
    snapshot_of,
)


@dataclass(frozen=True)
class PreparedSave:
    """A save that all ranks have agreed on. It refers to no tensor, so it may outlive the pause."""

    attempt: Attempt
    proposal: Proposal | None
    """Only the coordinator has one."""
    is_root_ready: bool
    """If not, the ranks must call `Session.prepare_root` before they write."""
    manifest: bytes
    watchlist: Watchlist
    nbytes: int
    """This rank's share."""
    timer: PhaseTimer
    copied: CopyList
    addresses: Sequence[int]
    """Where each tensor lay in the pause, by its number in `copied`."""

    def trained_among(self, non_finite: Collection[int]) -> set[int]:
        """Of the entries in which the scan has found NaNs, those that count towards divergence."""
        if not non_finite:
            return set()
        numbers = dict(zip(self.copied.entries.tolist(), self.copied.numbers.tolist(), strict=True))
        return self.watchlist.trained_among({it: self.addresses[numbers[it]] for it in non_finite})


@dataclass(frozen=True)
class _CachedPlan:
    """What a rank worked out for one save, and uses again while its state's structure is the same.

    It holds no tensor and no address, so it can neither go stale nor keep memory alive.
    """

    structure: Structure
    description: Description
    digests: Digests
    to_compare: CopyList
    """The leaves that other ranks may have too. They are fingerprinted at every save."""
    to_write: CopyList
    manifest: bytes
    watchlist: Watchlist

    @classmethod
    def empty(cls, structure: Structure) -> _CachedPlan:
        description, nothing = describe(structure), copy_list(structure, ())
        digests = Digests.of(*description)
        return cls(structure, description, digests, nothing, nothing, b"", Watchlist(()))


class _Decision(NamedTuple):
    """The coordinator's go-ahead for a save."""

    attempt: Attempt
    manifest: bytes | None
    """None if it is the same as in the last save."""
    warnings: Sequence[str]
    is_root_ready: bool


class _Answer(NamedTuple):
    """A decision if the cached plan holds. Otherwise, the ranks that are to send their entries."""

    decision: _Decision | None
    representatives: Sequence[int]
    changed_frozen: Sequence[str] = ()
    """If only some ranks saw these frozen weights change, all must capture the state again."""


_REQUEST = Round[SaveRequest, _Answer]("save")
_DESCRIBE = Round[StateDescription, bytes]("describe")
_COMPARE = Round[bytes, _Decision]("compare")


class SavePreparer:
    """A save takes one round here, `_REQUEST`.

    If any rank's structure is new, `_DESCRIBE` and `_COMPARE` follow, and the rounds that share the
    warnings.
    """

    def __init__(self, session: Session, *, check_finite: bool) -> None:
        self._session, self._check_finite = session, check_finite
        self._cached: _CachedPlan | None = None

    def prepare(
        self, step: int, state: Any, *, metrics: dict[str, Any], metadata: Any, timer: PhaseTimer
    ) -> tuple[PreparedSave, WriteBatch]:
        """Collective. Returns the save, and the memory that this rank is to copy for it."""
        session, channel = self._session, self._session.channel
        # If this call fails half-way, other ranks may have a newer plan than this one's.
        cached, self._cached = self._cached, None
        with channel.round(_REQUEST) as requesting:
            with timer.phase("walk"):
                metadata = records.checked_metadata(metadata)
                captured = capture(state, channel.size)
                devices.finish_callers_work()
                snapshot, unsaved_buffers = snapshot_of(captured), fingerprints_of(captured.modules)
                # A new warning needs the rounds that follow a new plan.
                has_warned = session.warned.issuperset(captured.warnings)
                if cached and has_warned and cached.structure == snapshot.structure:
                    fingerprints = _fingerprints(snapshot, cached.to_compare)
                else:
                    cached, fingerprints = _CachedPlan.empty(snapshot.structure), None
            request = SaveRequest(step, cached.digests, fingerprints, captured.changed_frozen())
            if requests := requesting.gather(request):
                requesting.broadcast(self._answer(requests))

        if requesting.answer.changed_frozen:
            captured.keep_frozen(set(requesting.answer.changed_frozen))
            return self.prepare(step, state, metrics=metrics, metadata=metadata, timer=timer)
        if (decision := requesting.answer.decision) is None:
            is_representative = channel.rank in requesting.answer.representatives
            cached, decision = self._replan(step, snapshot, cached, is_representative)
        warnings = [*decision.warnings]
        if decision.manifest:
            cached, plan_warnings = self._use_manifest(cached, decision.manifest)
            warnings += plan_warnings
        if decision.manifest or decision.warnings:
            # Before anything is copied, so that a save which raises a warning does not commit.
            session.warn_once([*warnings, *captured.warnings])

        proposal = None
        if session.coordinator:
            lineage = session.coordinator.lineage
            proposal = Proposal(
                decision.attempt, lineage.run, lineage.parent, cached.manifest, metrics, metadata
            )
        batch = dataclasses.replace(
            items_of(snapshot, cached.to_write), unsaved_buffers=unsaved_buffers
        )
        self._cached = cached
        save = PreparedSave(
            attempt=decision.attempt,
            proposal=proposal,
            is_root_ready=decision.is_root_ready,
            manifest=cached.manifest,
            watchlist=cached.watchlist,
            nbytes=int(batch.sizes.sum()),
            timer=timer,
            copied=cached.to_write,
            addresses=snapshot.table.addresses,
        )
        return save, batch

    def _replan(
        self, step: int, snapshot: Snapshot, cached: _CachedPlan, is_representative: bool
    ) -> tuple[_CachedPlan, _Decision]:
        """The coordinator merges the ranks' structures, and then compares their replicas."""
        channel, (entries, local_shards) = self._session.channel, cached.description
        with channel.round(_DESCRIBE) as describing:
            packed = records.pack(entries) if is_representative else None
            if descriptions := describing.gather(StateDescription(packed, local_shards)):
                describing.scatter(
                    self._session.require_coordinator().planner.describe(descriptions)
                )
        shared = (WriteItem(it, it, None) for it in planner.entries_in(describing.answer))
        to_compare = copy_list(cached.structure, shared)
        with channel.round(_COMPARE) as comparing:
            if fingerprints := comparing.gather(_fingerprints(snapshot, to_compare)):
                comparing.broadcast(self._decide(step, fingerprints))
        return dataclasses.replace(cached, to_compare=to_compare), comparing.answer

    def _use_manifest(self, cached: _CachedPlan, encoded: bytes) -> tuple[_CachedPlan, list[str]]:
        """Work out this rank's writes under a new manifest, and the manifest's warnings."""
        channel = self._session.channel
        manifest = records.decode_manifest(encoded, "The new manifest", channel.size)
        items = plan.write_items(manifest, channel.rank, cached.description.entries)
        to_write = copy_list(cached.structure, items)
        watchlist = Watchlist(manifest.entries if self._check_finite else ())
        updated = dataclasses.replace(
            cached, to_write=to_write, manifest=encoded, watchlist=watchlist
        )
        return updated, plan.warnings(manifest)

    def _answer(self, requests: Sequence[SaveRequest]) -> _Answer:
        """On rank 0."""
        if len(changes := {tuple(request.changed_frozen) for request in requests}) > 1:
            return _Answer(None, (), sorted(set().union(*changes)))
        if representatives := self._session.require_coordinator().planner.check_requests(requests):
            return _Answer(None, representatives)
        fingerprints = [request.fingerprints or b"" for request in requests]
        return _Answer(self._decide(requests[0].step, fingerprints), ())

    def _decide(self, step: int, fingerprints: Sequence[bytes]) -> _Decision:
        """On rank 0."""
        session, coordinator = self._session, self._session.require_coordinator()
        attempt = coordinator.begin_attempt(session.root, step)
        manifest = coordinator.planner.compare(fingerprints)
        is_ready = coordinator.is_root_ready(session.root)
        return _Decision(attempt, manifest, session.new_warnings(), is_ready)

    def forget_plan(self) -> None:
        self._cached = None


def _fingerprints(snapshot: Snapshot, leaves: CopyList) -> bytes:
    numbers = fingerprint.of_items(items_of(snapshot, leaves))
    return struct.pack(f"<{len(numbers)}Q", *numbers)
