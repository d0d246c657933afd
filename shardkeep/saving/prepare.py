"""The first part of the pause: capture the state, and agree on who writes which part of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.common import devices, records
from shardkeep.common.schema import WriteBatch, WriteItem, path_of
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator import plan
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.commit_record import Proposal
from shardkeep.coordinator.planner import Digests, Instructions, SaveRequest, StateDescription
from shardkeep.coordinator.replicas import Grouping
from shardkeep.coordinator.session import Session
from shardkeep.coordinator.watchlist import Watchlist
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.write import arrangement, fingerprint
from shardkeep.state.buffer_fingerprints import fingerprints_of
from shardkeep.state.capture import Captured, capture
from shardkeep.state.optimizers import live_parameters
from shardkeep.state.snapshot import (
    CopyList,
    Description,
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
    manifest_checksum: int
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
    grouping: Grouping
    to_write: CopyList
    watchlist: Watchlist
    top_level_ids: NDArray[np.intp] | None = None

    def path_of(self, position: int) -> str:
        """The path of the item at a position in `to_write`."""
        return path_of(self.description.entries, self.to_write.items[position].local)

    @classmethod
    def empty(cls, structure: Structure) -> _CachedPlan:
        description, nothing = describe(structure), copy_list(structure, ())
        digests, grouping = Digests.of(*description), Grouping(b"", b"")
        return cls(structure, description, digests, nothing, grouping, nothing, Watchlist(()))


class _Decision(NamedTuple):
    """The coordinator's go-ahead for a save."""

    attempt: Attempt
    manifest_checksum: int
    warnings: Sequence[str]
    """The coordinator's."""
    some_rank_warns: bool
    is_root_ready: bool


class _Answer(NamedTuple):
    """With neither a decision nor instructions, the ranks are to describe their structures."""

    decision: _Decision | None = None
    instructions: Instructions | None = None
    """None if the last save's plan holds."""
    is_representative: bool = False
    """Whether this rank describes its entries, for all that have the same."""
    changed_frozen: Sequence[str] = ()
    """If only some ranks saw these frozen weights change, all must capture the state again."""


_REQUEST = Round[SaveRequest, _Answer]("save")
_DESCRIBE = Round[StateDescription, Instructions]("describe")
_COMPARE = Round[bytes, _Answer]("compare")
_ASSIGN = Round[None, plan.OwnBoxes]("assign")


class SavePreparer:
    """A save takes one round here, `_REQUEST`.

    If any rank's structure is new, `_DESCRIBE` and `_COMPARE` follow, and `_COMPARE` again if
    replicas differ. A new plan ends with `_ASSIGN`. If there are warnings, two rounds share them.
    Only rank 0 has the manifest, which grows with the ranks.
    """

    def __init__(self, session: Session, *, check_finite: bool, overlap: bool) -> None:
        self._session, self._check_finite, self._overlap = session, check_finite, overlap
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
                fingerprints: Sequence[int] = ()
                if cached and cached.structure == snapshot.structure:
                    fingerprints = fingerprint.of_items(items_of(snapshot, cached.to_compare))
                    digests = cached.grouping.digests(fingerprints)
                else:
                    cached, digests = _CachedPlan.empty(snapshot.structure), None
            warns = not session.warned.issuperset(captured.warnings)
            request = SaveRequest(step, cached.digests, digests, captured.changed_frozen(), warns)
            if requests := requesting.gather(request):
                requesting.scatter(self._answer(requests))

        answer = requesting.answer
        if answer.changed_frozen:
            captured.keep_frozen(set(answer.changed_frozen))
            return self.prepare(step, state, metrics=metrics, metadata=metadata, timer=timer)
        if not (answer.decision or answer.instructions):
            cached, instructions = self._describe(cached, answer.is_representative)
            answer, fingerprints = _Answer(instructions=instructions), ()
        while (decision := answer.decision) is None:
            assert answer.instructions is not None
            with channel.round(_COMPARE) as comparing:
                fingerprints = fingerprints or fingerprint.of_items(
                    items_of(snapshot, cached.to_compare)
                )
                if reports := comparing.gather(answer.instructions.grouping.digests(fingerprints)):
                    comparing.scatter(self._decide(requests, reports))
            answer = comparing.answer
        if answer.instructions:
            cached = self._take_new_plan(cached, answer.instructions)
        if decision.warnings or decision.some_rank_warns:
            # Before anything is copied, so that a save which raises a warning does not commit.
            session.warn_once([*decision.warnings, *captured.warnings])

        proposal = None
        if coordinator := session.coordinator:
            lineage, manifest = coordinator.lineage, coordinator.planner.manifest
            proposal = Proposal(
                decision.attempt, lineage.run, lineage.parent, manifest, metrics, metadata
            )
        batch = dataclasses.replace(
            items_of(snapshot, cached.to_write),
            unsaved_buffers=unsaved_buffers,
            top_level_ids=cached.top_level_ids,
        )
        if self._overlap:
            batch = _with_optimizer_positions(batch, cached, captured)
        self._cached = cached
        save = PreparedSave(
            attempt=decision.attempt,
            proposal=proposal,
            is_root_ready=decision.is_root_ready,
            manifest_checksum=decision.manifest_checksum,
            watchlist=cached.watchlist,
            nbytes=int(batch.sizes.sum()),
            timer=timer,
            copied=cached.to_write,
            addresses=snapshot.table.addresses,
        )
        return save, batch

    def _describe(
        self, cached: _CachedPlan, is_representative: bool
    ) -> tuple[_CachedPlan, Instructions]:
        """The coordinator merges the ranks' structures, and says what each must fingerprint."""
        session, (entries, local_shards) = self._session, cached.description
        with session.channel.round(_DESCRIBE) as describing:
            packed = records.pack(entries) if is_representative else None
            if descriptions := describing.gather(StateDescription(packed, local_shards)):
                describing.scatter(session.require_coordinator().planner.describe(descriptions))
        shared = (WriteItem(it, it, None) for it in describing.answer.grouping.compared.tolist())
        to_compare = copy_list(cached.structure, shared)
        return dataclasses.replace(cached, to_compare=to_compare), describing.answer

    def _take_new_plan(self, cached: _CachedPlan, instructions: Instructions) -> _CachedPlan:
        """Learn which boxes this rank writes."""
        with self._session.channel.round(_ASSIGN) as assigning:
            if assigning.gather(None):
                assigning.scatter(self._session.require_coordinator().planner.take_boxes())
        (grouping, placement), entries = instructions, cached.description.entries
        assert placement is not None
        ids = grouping.ids.tolist()
        items = plan.write_items(entries, ids, placement.layouts, assigning.answer)
        stored_in = [placement.ties.get(local, index) for local, index in enumerate(ids)]
        return dataclasses.replace(
            cached,
            grouping=grouping,
            to_write=copy_list(cached.structure, items),
            watchlist=Watchlist(entries if self._check_finite else (), stored_in),
            top_level_ids=arrangement.top_level_ids(entries, stored_in, items),
        )

    def _answer(self, requests: Sequence[SaveRequest]) -> list[_Answer]:
        """On rank 0."""
        if len(changes := {tuple(request.changed_frozen) for request in requests}) > 1:
            return [_Answer(changed_frozen=sorted(set().union(*changes)))] * len(requests)
        if representatives := self._session.require_coordinator().planner.check_requests(requests):
            answers = [_Answer()] * len(requests)
            for rank in representatives:
                answers[rank] = _Answer(is_representative=True)
            return answers
        return self._decide(requests, [request.group_digests or b"" for request in requests])

    def _decide(self, requests: Sequence[SaveRequest], digests: Sequence[bytes]) -> list[_Answer]:
        """On rank 0."""
        session, coordinator = self._session, self._session.require_coordinator()
        planner, decision = coordinator.planner, None
        by_rank = planner.compare(digests)
        if not by_rank or by_rank[0].placement:
            attempt = coordinator.begin_attempt(session.root, requests[0].step)
            is_ready = coordinator.is_root_ready(session.root)
            warnings = [*session.new_warnings(), *(planner.warnings if by_rank else ())]
            checksum, warns = records.checksum(planner.manifest), any(it.warns for it in requests)
            decision = _Decision(attempt, checksum, warnings, warns, is_ready)
        if not by_rank:
            return [_Answer(decision)] * len(digests)
        answers = {key: _Answer(decision, it) for key, it in {id(it): it for it in by_rank}.items()}
        return [answers[id(it)] for it in by_rank]

    def forget_plan(self) -> None:
        self._cached = None


def _with_optimizer_positions(
    batch: WriteBatch, cached: _CachedPlan, captured: Captured
) -> WriteBatch:
    """Add what a deferred copy needs: the items that optimizers change, and the items' paths."""
    stepped = live_parameters.optimizer_addresses(captured.optimizers)
    addresses = captured.table.addresses
    wanted, values = cached.to_write, set(batch.values)
    positions = [
        position
        for position, number in enumerate(wanted.numbers.tolist())
        if position not in values and addresses[number] in stepped
    ]
    return dataclasses.replace(batch, optimizer_positions=positions, path_of=cached.path_of)
