"""A resume with a fast tier: the highest commit that counts and is whole, wherever it lies."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shardkeep.common.schema import Step
from shardkeep.coordinator.commit import Proposal
from shardkeep.coordinator.retention import RetentionPolicy
from shardkeep.coordinator.session import Job
from shardkeep.errors import CheckpointNotFoundError, CorruptCheckpointError, StorageError, some
from shardkeep.local_tier import inventory
from shardkeep.local_tier.flush import StoredTensor
from shardkeep.local_tier.inventory import Found, OpenFiles
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.topology import Topology
from shardkeep.restoring.routes import Holdings
from shardkeep.restoring.select import Asking, Finder, Offer
from shardkeep.restoring.shared_reads import Copies, SharedReader
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt, lineages
from shardkeep.shard_io.read.shard_stream import MANIFEST_FILE
from shardkeep.shard_io.storage.base import StoragePath

_MOST_RESTARTS = 100
_ADVICE = "If its nodes still have their files, start this job there, before it saves."


class OnNodes(NamedTuple):
    holders: Sequence[Sequence[int]]
    teller: int | None
    """The node that gives the record, if the root has none."""
    parent: str | None
    """The newest checkpoint of its line in the root."""


class TierFinder(Finder):
    """`expected` is the job's last fast commit, if the root may lack it.

    `resumed` is told what has been restored, and how to flush it if the root lacks it.
    """

    def __init__(
        self,
        job: Job,
        step: Step,
        node: Node,
        cluster: Topology,
        expected: Attempt | None,
        resumed: Callable[[Attempt | None, StoredTensor | None], None],
    ) -> None:
        super().__init__(job.channel, job.root, step, job)
        self._node, self._cluster, self._resumed = node, cluster, resumed
        self._expected = expected
        self._number = cluster.node_of[job.channel.rank]
        self._is_keeper = cluster.members[self._number][0] == job.channel.rank
        self._records: dict[str, bytes] = {}
        self._tried: tuple[Attempt, Found] | None = None
        """The last offer, if only the nodes have it."""
        self._damage: dict[Attempt, str] = {}
        self._restarts = 0
        self._newest_on_nodes: Attempt | None = None

    def newest_seen(self) -> Attempt | None:
        return max(filter(None, (super().newest_seen(), self._newest_on_nodes)), default=None)

    def ask(self, failure: str | None, *, missed_a_file: bool) -> Offer | None:
        offer = super().ask(failure, missed_a_file=missed_a_file)
        if offer is None or not offer.on_nodes:
            return offer
        name, on_nodes = offer.name, OnNodes(*offer.on_nodes)
        record = offer.record or self._channel.agree(
            "record",
            lambda: self._records.get(name) if on_nodes.teller == self._number else None,
            lambda messages: next(filter(None, messages)),
        )
        return offer._replace(record=record, on_nodes=on_nodes)

    def _held(self) -> Any:
        if not self._is_keeper or self._step == "best":
            return ()
        self._records, report = inventory.report_of(self._node)
        return report

    def _choose(self, askings: Sequence[Asking]) -> tuple[Offer | None, list[str]]:
        found = inventory.added_up([askings[ranks[0]].held for ranks in self._cluster.members])
        if self._tried:
            self._reject_fast(*self._tried, askings[0].failure or "", found)
        else:
            self._reject(askings)
        self._tried, claims = None, catalog.claims(self._place)
        found = {
            attempt: it
            for attempt, it in found.items()
            if attempt.job in claims and self._step in (None, attempt.step)
        }
        top = self._newest_in_root() if found else None
        floor = catalog.parse_attempt(top.place.name) if top else None
        self._newest_on_nodes = max(filter(None, (*found, floor)), default=None)
        counted = {a: it for a, it in found.items() if self._has_footing(a, it, top)}
        offer, chosen = None, None
        for attempt, it in counted.items():
            is_abandoned = any(
                lineages.within(o.gist.abandoned_ranges, [attempt]) for o in counted.values()
            )
            is_sound = it.is_whole and attempt not in self._damage
            is_above = floor is None or attempt > floor
            if is_sound and is_above and not (is_abandoned and self._step is None):
                offer, chosen = self._from_nodes(attempt, it, top), attempt
                break
        if offer is None and (offer := self._from_either(counted, top)):
            chosen = catalog.parse_attempt(offer.name)
        if offer is None and self._damage:
            raise CorruptCheckpointError(
                f"{self._place} has no checkpoint yet, and no fast commit is intact. "
                f"{' '.join(self._damage.values())} To start afresh, empty `local` on every node."
            )
        offer = offer and offer._replace(damage=[*self._damage.values(), *offer.damage])
        notices = self._of_losses(counted, chosen, claims, floor or chosen)
        if self._tried and self._selector.damage:
            damage = next(iter(self._selector.damage.values()))
            notices.append(f"The nodes' copy was read in place of the root's. {damage}")
        return offer, notices

    def _newest_in_root(self) -> ListedAttempt | None:
        with contextlib.suppress(CheckpointNotFoundError):
            return next(iter(self._selector.candidates()), None)
        return None

    def _has_footing(self, attempt: Attempt, found: Found, top: ListedAttempt | None) -> bool:
        """Whether the checkpoint that a fast commit follows, or a later one of its run, stands."""
        if (parent := catalog.parse_attempt(found.gist.parent or "")) is None:
            return True

        def will_do(listed: ListedAttempt) -> bool:
            named = catalog.parse_attempt(listed.place.name)
            if named is None or named < parent or not listed.committed:
                return False
            is_of_run = listed.commit is not None and listed.commit.run == found.gist.run
            return is_of_run or named == parent or named.job == attempt.job

        def any_will_do(window: list[ListedAttempt]) -> bool:
            return any(map(will_do, window))

        return (top is not None and will_do(top)) or any_will_do(
            catalog.scan(self._place, among=lambda it: it >= parent, enough=any_will_do)
        )

    def _from_nodes(self, attempt: Attempt, found: Found, top: ListedAttempt | None) -> Offer:
        """The offer of a commit that only the nodes have. A flush may have ended since it began."""
        parent, named = found.gist.parent, catalog.parse_attempt(top.place.name if top else "")
        is_of_run = top and top.commit and top.commit.run == found.gist.run
        is_below = (
            named and named < attempt and not lineages.within(found.gist.abandoned_ranges, [named])
        )
        # A user may delete a damaged twin, so it serves only if its own parent has been pruned.
        is_orphan = (
            named == attempt and parent and not catalog.read_commit(self._place / parent).committed
        )
        if is_orphan or (is_of_run and is_below):
            parent = str(named)
        self._tried = attempt, found
        on_nodes = OnNodes(found.holders, found.tellers[0], parent)
        return Offer(str(attempt), b"", (), False, True, on_nodes)

    def _from_either(
        self, counted: dict[Attempt, Found], top: ListedAttempt | None
    ) -> Offer | None:
        """The root's choice, with whatever the nodes have of it. They may mend its newest, too."""
        attempt = catalog.parse_attempt(top.place.name) if top else None
        twin = counted.get(attempt) if attempt and attempt not in self._damage else None
        try:
            offer = self._from_root()
        except CorruptCheckpointError:
            if not (twin and twin.is_whole):
                raise
            offer = None
        if not (attempt and twin):
            return offer
        if offer and offer.name == str(attempt):
            return offer._replace(on_nodes=OnNodes(twin.holders, None, offer.name))
        return self._from_nodes(attempt, twin, top) if twin.is_whole else offer

    def _reject_fast(
        self, attempt: Attempt, before: Found, failure: str, found: dict[Attempt, Found]
    ) -> None:
        """If a record has gone, an earlier job that still runs has moved on. That is no damage."""
        if attempt in found and set(found[attempt].tellers) >= set(before.tellers):
            self._damage[attempt] = failure
            return
        self._restarts += 1
        if self._restarts >= _MOST_RESTARTS:
            raise StorageError(
                f"A job that saves to {self._node.local} replaced {self._restarts} fast commits in "
                "a row while they were being read. Stop that job."
            )

    def _of_losses(
        self,
        counted: dict[Attempt, Found],
        chosen: Attempt | None,
        claims: Sequence[JobId],
        floor: Attempt | None,
    ) -> list[str]:
        if self._step is not None:
            return []
        newer = {a: it for a, it in counted.items() if chosen is None or a > chosen}
        if broken := [(a, it) for a, it in newer.items() if not it.is_whole]:
            attempt, it = broken[0]
            ranks = [rank for rank, nodes in enumerate(it.holders[:-1]) if not nodes]
            lacks = f"the shards of rank {some(ranks)}" if ranks else "its manifest"
            return [
                f"Steps may be lost: step {attempt.step} was committed on the nodes, but no node "
                f"of this job has {lacks}. {_ADVICE}"
            ]
        last = self._expected
        if last and last not in counted and (chosen is None or chosen < last):
            return [
                f"Steps may be lost: this job had step {last.step} on its nodes, and it is gone or "
                "no longer counts. Keep other programs out of `local` and the root."
            ]
        known = {attempt.job for attempt, it in counted.items() if it.is_whole}
        known |= {self._job.lead.standing.id} if self._job else set()
        unknown = list(itertools.takewhile(lambda job: job not in known, claims[::-1]))[::-1]
        return self._of_lost_steps(unknown, floor, _ADVICE)

    def relay(self, offer: Offer) -> SharedReader | None:
        if not offer.on_nodes:
            return super().relay(offer)
        holders, teller, _ = offer.on_nodes
        files = (*range(len(holders) - 1), MANIFEST_FILE)
        mine = [file for file in files if self._number in holders[file]]
        opened = OpenFiles(self._node.folder / offer.name, mine)
        holdings, names = Holdings(self._cluster.node_of, holders), self._cluster.names
        under = self._folder_of(offer).url.removesuffix(offer.name)
        return SharedReader(
            self._channel, Copies(holdings, names, teller is None, opened.read, opened.close, under)
        )

    def _folder_of(self, offer: Offer) -> StoragePath:
        is_in_root = not offer.on_nodes or offer.on_nodes.teller is None
        return super()._folder_of(offer) if is_in_root else self._node.folder / offer.name

    def restored(self, offer: Offer, source: CheckpointSource, *, in_full: bool) -> None:
        attempt, on_nodes = catalog.parse_attempt(offer.name), offer.on_nodes
        if not on_nodes:
            super().restored(offer, source, in_full=in_full)
        elif self._job and self._job.coordinator:
            self._job.lead.resumed(offer.name, source.commit, on_nodes.parent, in_full=False)
        is_adopted = attempt and on_nodes and on_nodes.teller is not None
        self._resumed(attempt, self._adopted(on_nodes, source) if is_adopted else None)

    def _adopted(self, on_nodes: OnNodes, source: CheckpointSource) -> StoredTensor:
        commit, rank = source.commit, self._channel.rank
        attempt, proposal = catalog.parse_attempt(commit.name), None
        assert attempt is not None
        if rank == 0:
            manifest, notes = source.reader.encoded_manifest, (commit.metrics, commit.metadata)
            rules = RetentionPolicy(*commit.rules or (None, None, None))
            proposal = Proposal(attempt, commit.run, on_nodes.parent, manifest, *notes, rules)

        def shards(copy: int) -> dict[int, Any]:
            """Those of which this rank flushes the first copy, or the second."""
            mine, members = {}, self._cluster.members[self._number]
            for file, nodes in enumerate(on_nodes.holders[:-1]):
                is_here = copy < len(nodes) and nodes[(file + copy) % len(nodes)] == self._number
                if is_here and members[file // len(nodes) % len(members)] == rank:
                    mine[file] = commit.shards[file]
            return mine

        return StoredTensor(attempt, source.folder, proposal, shards(0), shards(1), is_adopted=True)
