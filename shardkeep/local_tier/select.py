"""The candidates of a resume with `local`: the nodes' fast commits, and the root's checkpoints.

"Which fast commit counts" in `docs/protocol.md` has the rules.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import posixpath
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardkeep.common.schema import DIVERGED, Step
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.session import Session
from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError, some
from shardkeep.local_tier import inventory
from shardkeep.local_tier.flush import SaveOnNodes
from shardkeep.local_tier.inventory import AttemptOnNode, FastCommit, FastCommits, OpenFiles
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.topology import Topology
from shardkeep.restoring.routes import Holdings
from shardkeep.restoring.select import (
    Candidate,
    OnNodes,
    Rejection,
    RootCandidates,
    Selected,
    SelectRequest,
)
from shardkeep.restoring.shared_reads import NodeCopies, SharedReader
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt, cautions, history
from shardkeep.shard_io.catalog.ancestry import Descent
from shardkeep.shard_io.catalog.selector import MAX_RESTARTS
from shardkeep.shard_io.read.shard_stream import MANIFEST_FILE
from shardkeep.shard_io.storage.base import StoragePath

_ADVICE = "If its nodes still have their files, start this job there, before it saves."


class _Report(NamedTuple):
    request: SelectRequest
    on_node: Sequence[AttemptOnNode]
    """Only node leaders list their node."""


_CHOOSE = Round[_Report, Selected]("restore")


class Resumed(NamedTuple):
    attempt: Attempt | None
    unusable: Sequence[Attempt]
    """On rank 0: the fast commits that could not be read, or in which a scan has found NaNs."""
    is_on_nodes: bool
    unflushed: SaveOnNodes | None
    """How to flush it, if the root lacks it."""


class NodeCandidates:
    """Offers the newest usable fast commit, and otherwise what the root's selector chooses.

    Args:
        expected: The job's own last fast commit, if the root may lack it.
        on_restored: Is told what has been restored.
    """

    def __init__(
        self,
        session: Session,
        step: Step,
        node: Node,
        topology: Topology,
        *,
        expected: Attempt | None,
        on_restored: Callable[[Resumed], None],
    ) -> None:
        self.path, self.coordinator = session.root, session.coordinator
        self._session, self._node, self._topology = session, node, topology
        self._expected, self._on_restored = expected, on_restored
        self._root = RootCandidates.of_session(session, step)
        self._node_number = topology.node_of[session.channel.rank]
        self._last_from_nodes: tuple[Attempt, FastCommit] | None = None
        """The last candidate, if only the nodes have it."""
        self._damage: dict[Attempt, str] = {}
        self._newest_seen: Attempt | None = None
        self._restarts = 0

    def select(self, rejection: Rejection | None) -> Selected:
        channel = self._session.channel
        records: dict[str, bytes] = {}
        on_node: list[AttemptOnNode] = []
        with channel.round(_CHOOSE) as choosing:
            if self._topology.is_leader(channel.rank):
                records, on_node = inventory.list_node(self._node)
            if reports := choosing.gather(_Report(self._root.request(rejection), on_node)):
                try:
                    choosing.broadcast(self._choose(reports))
                finally:
                    self._root.record_damage()
        candidate, warnings = choosing.answer
        if candidate and candidate.on_nodes and not candidate.record:
            own_copy = records.get(candidate.name)
            record = inventory.fetch_record(channel, self._topology, candidate.on_nodes, own_copy)
            candidate = candidate._replace(record=record)
        return Selected(candidate, warnings)

    # From here to `shared_reader`, all runs on rank 0.

    def _choose(self, reports: Sequence[_Report]) -> Selected:
        found = inventory.combine([reports[ranks[0]].on_node for ranks in self._topology.members])
        requests, claims = [report.request for report in reports], catalog.claims(self.path)
        found = {attempt: it for attempt, it in found.items() if attempt.job in claims}
        lineage = inventory.whole_in_lineage(found)
        self._root.begin(requests, {it: found[it].header.named_resume for it in lineage})
        self._reject(requests, found)
        step = self._root.step
        newest_on_nodes = max(found, default=None)
        found = {attempt: it for attempt, it in found.items() if step in (None, attempt.step)}
        self._root.selector.fast_commit = None
        top = self._newest_in_root() if found else None
        top_attempt = catalog.parse_attempt(top.location.name) if top else None
        self._newest_seen = max(filter(None, (newest_on_nodes, top_attempt)), default=None)
        valid = inventory.with_parent_in_root(self.path, found, top)
        top = self._follow_newest(valid, top)

        newer = self._usable_above(valid, history.original_attempt(top) if top else None)
        diverged = list(itertools.takewhile(lambda it: self._passes_over(valid[it]), newer))
        candidate: Candidate | None
        if attempt := next(iter(newer[len(diverged) :]), None):
            candidate = self._from_nodes(attempt, valid[attempt], top)
        else:
            candidate = self._from_root(valid, top)
        if candidate is None and (self._damage or diverged):
            raise CorruptCheckpointError(
                f"{self.path} has no checkpoint yet that the newest fast commit continues, and no "
                f"fast commit is intact and healthy. {' '.join(self._damage.values())} To give "
                "them up, empty `local` on every node."
            )

        chosen = catalog.parse_attempt(candidate.name) if candidate else None
        newest_in_root = top_attempt or self._root.selector.newest_seen or chosen
        losses = self._warn_of_losses(valid, chosen, claims, newest_in_root)
        warnings = [*self._root.warnings(), *losses]
        if candidate is None:
            return Selected(None, [*warnings, *self._root.selector.warnings()])
        if diverged and chosen:
            headers = [valid[it].header for it in reversed(diverged)]
            warnings.append(cautions.of_fallback(chosen.step, headers))
        if self._last_from_nodes and (root_damage := list(self._root.selector.damage.values())):
            warnings.append(f"The nodes' copy was read in place of the root's. {root_damage[0]}")
        damage = [*self._damage.values(), *candidate.damage]
        return Selected(candidate._replace(damage=damage), warnings)

    def _reject(self, requests: Sequence[SelectRequest], found: FastCommits) -> None:
        """Note why the last candidate failed, if there was one."""
        last, self._last_from_nodes = self._last_from_nodes, None
        if last is None:
            return self._root.reject(requests)
        attempt, before = last
        if attempt in found and set(found[attempt].record_holders) >= set(before.record_holders):
            self._damage[attempt] = requests[0].rejection.reason if requests[0].rejection else ""
            return
        # A record has gone, so an earlier job that still runs has replaced it. That is no damage.
        self._restarts += 1
        if self._restarts >= MAX_RESTARTS:
            raise StorageError(
                f"A job that saves to {self._node.local} replaced {self._restarts} fast commits in "
                "a row while they were being read. Stop that job."
            )

    def _newest_in_root(self) -> ListedAttempt | None:
        with contextlib.suppress(CheckpointNotFoundError):
            return next(iter(self._root.selector.search().commits), None)
        return None

    def _follow_newest(self, valid: FastCommits, top: ListedAttempt | None) -> ListedAttempt | None:
        """Keep a fallback to the newest commit's lineage. Returns the root's newest in that."""
        newest = next(iter(inventory.whole_in_lineage(valid)), None)
        in_root = history.original_attempt(top) if top else None
        if self._root.step is not None or not (newest and in_root and newest > in_root):
            return top
        if newest not in self._damage and not self._passes_over(valid[newest]):
            return top
        header = valid[newest].header
        self._root.selector.fast_commit = Descent(tuple(header.abandoned_ranges), run=header.run)
        return self._newest_in_root()

    def _usable_above(self, valid: FastCommits, top: Attempt | None) -> list[Attempt]:
        """Newest first. A step that is asked for by name may have been abandoned."""
        whole = [attempt for attempt, commit in valid.items() if commit.is_whole]
        usable = inventory.whole_in_lineage(valid) if self._root.step is None else whole
        return [it for it in usable if it not in self._damage and (top is None or it > top)]

    def _has_diverged(self, commit: FastCommit) -> bool:
        return bool(commit.header.diverged) and self._session.require_coordinator().divergence.is_on

    def _passes_over(self, commit: FastCommit) -> bool:
        return self._has_diverged(commit) and self._root.step is None

    def _from_nodes(
        self, attempt: Attempt, commit: FastCommit, top: ListedAttempt | None
    ) -> Candidate:
        """The candidate for a commit that is read from the nodes alone."""
        self._last_from_nodes, warnings = (attempt, commit), []
        if self._has_diverged(commit):
            warnings.append(cautions.of_diverged(self._node.folder_of(attempt), commit.header))
        return Candidate(
            name=str(attempt),
            record=b"",
            damage=(),
            marks=[DIVERGED] if commit.header.diverged else [],
            shares_reads=True,
            on_nodes=inventory.locate(self.path, attempt, commit, top),
            warnings=warnings,
        )

    def _from_root(self, valid: FastCommits, top: ListedAttempt | None) -> Candidate | None:
        """The root's choice. Where the nodes have a checkpoint too, their copy helps."""
        copies = {str(it): it for it in valid if it not in self._damage}
        candidate, failure = None, None
        try:
            candidate = self._root.choose()
        except CorruptCheckpointError as error:
            failure = error
        for name in map(posixpath.basename, self._root.selector.damage):
            copy = valid[copies[name]] if name in copies else None
            if copy and copy.is_whole and not self._passes_over(copy):
                return self._from_nodes(copies[name], copy, top)
        if failure:
            raise failure
        if candidate is None or candidate.name not in copies:
            return candidate
        nodes_by_file = valid[copies[candidate.name]].nodes_by_file
        on_nodes = OnNodes(nodes_by_file, None, candidate.name)
        return candidate._replace(on_nodes=on_nodes, shares_reads=self._root.all_share_reads)

    def _warn_of_losses(
        self,
        valid: FastCommits,
        chosen: Attempt | None,
        claims: Sequence[JobId],
        newest_in_root: Attempt | None,
    ) -> list[str]:
        if self._root.step is not None:
            return []
        for attempt, commit in valid.items():
            if (chosen is None or attempt > chosen) and not commit.is_whole:
                ranks = [rank for rank, nodes in enumerate(commit.nodes_by_file[:-1]) if not nodes]
                lacks = f"the shards of rank {some(ranks)}" if ranks else "its manifest"
                return [
                    f"Steps may be lost: step {attempt.step} was committed on the nodes, but no "
                    f"node of this job has {lacks}. {_ADVICE}"
                ]
        last = self._expected
        if last and last not in valid and (chosen is None or chosen < last):
            return [
                f"Steps may be lost: this job had step {last.step} on its nodes, and it is gone or "
                "no longer counts. Keep other programs out of `local` and the root."
            ]
        known = {attempt.job for attempt, commit in valid.items() if commit.is_whole}
        known.add(self._session.require_coordinator().claim.id)
        unknown = list(itertools.takewhile(lambda job: job not in known, claims[::-1]))[::-1]
        return cautions.of_steps_on_nodes(self.path, unknown, newest_in_root, _ADVICE)

    def shared_reader(self, candidate: Candidate) -> SharedReader | None:
        if not (on_nodes := candidate.on_nodes):
            return self._root.shared_reader(candidate)
        files = (*range(len(on_nodes.nodes_by_file) - 1), MANIFEST_FILE)
        here = [file for file in files if self._node_number in on_nodes.nodes_by_file[file]]
        opened = OpenFiles(self._folder_on_node(candidate), here)
        copies = NodeCopies(
            holdings=Holdings(self._topology.node_of, on_nodes.nodes_by_file),
            names=self._topology.names,
            is_in_root=on_nodes.record_holder is None,
            read=opened.read,
            close=opened.close,
            path_prefix=self.folder(candidate).url.removesuffix(candidate.name),
        )
        return SharedReader(
            self._session.channel, self._session.root, copies, is_wanted=candidate.shares_reads
        )

    def folder(self, candidate: Candidate) -> StoragePath:
        if _is_only_on_nodes(candidate):
            return self._folder_on_node(candidate)
        return self._root.folder(candidate)

    def _folder_on_node(self, candidate: Candidate) -> StoragePath:
        attempt = catalog.parse_attempt(candidate.name)
        assert attempt is not None
        return self._node.folder_of(attempt)

    def note_restored(
        self,
        candidate: Candidate,
        source: CheckpointSource,
        *,
        in_full: bool,
        diverged: Sequence[str],
    ) -> None:
        on_nodes, coordinator = candidate.on_nodes, self._session.coordinator
        if not on_nodes:
            self._root.note_restored(candidate, source, in_full=in_full, diverged=diverged)
        elif coordinator:  # The root's copy was not read, so this says nothing about its damage.
            coordinator.note_resume(candidate.name, source.commit, on_nodes.parent)
        attempt, unflushed = catalog.parse_attempt(candidate.name), None
        self._root.note_intent(attempt, self._newest_seen)
        unusable = list(self._damage)
        if attempt and on_nodes and _is_only_on_nodes(candidate):
            commit = source.commit
            if diverged:  # Its record does not say so, and it would pass for healthy.
                commit = dataclasses.replace(commit, non_finite=(), diverged=tuple(diverged))
                unusable.append(attempt)
            manifest, rank = source.reader.encoded_manifest, self._session.channel.rank
            unflushed = SaveOnNodes.adopt(
                commit, manifest, source.folder, on_nodes, self._topology, rank
            )
        self._on_restored(Resumed(attempt, unusable, bool(on_nodes), unflushed))

    def note_empty(self) -> None:
        self._root.note_intent(None, self._newest_seen)


def _is_only_on_nodes(candidate: Candidate) -> bool:
    return candidate.on_nodes is not None and candidate.on_nodes.record_holder is not None
