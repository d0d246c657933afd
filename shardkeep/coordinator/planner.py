"""The exchange inside the training pause, and what both sides remember to keep it short."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import xxhash

from shardkeep import records
from shardkeep.coordinator import plan
from shardkeep.coordinator.channel import Channel
from shardkeep.errors import UnsupportedStateError, UsageError, some
from shardkeep.schema import Box, Manifest, Node


class Described(Protocol):
    """One rank's state, as far as planning goes."""

    @property
    def nodes(self) -> Sequence[Node]: ...

    @property
    def holding(self) -> tuple[Any, bytes, Any]:
        """The last three fields of `plan.Holding`."""

    def fingerprints(self, nodes: Sequence[int]) -> list[int]: ...


class Planner:
    """The coordinator's side. Each method takes every rank's report and returns the answer."""

    def __init__(self, begin: Callable[[int], str]) -> None:
        self._begin = begin
        self._step = 0
        self._digests: list[Any] = []
        self._surveyed: list[Any] = []
        self._survey: plan.Survey | None = None
        self._differ: frozenset[int] | None = None
        self.manifest = b""

    def open(self, reports: Sequence[Any]) -> dict[str, Any]:
        steps = [step for step, _, _ in reports]
        if odd := [f"rank {r} passed {s}" for r, s in enumerate(steps) if s != steps[0]]:
            raise UsageError(
                f"Every rank must save the same step, but rank 0 passed {steps[0]} and "
                f"{some(odd)}. Nothing was written."
            )
        self._step = steps[0]
        self._digests = [digests for _, digests, _ in reports]
        prints = [fingerprints for _, _, fingerprints in reports]
        if self._digests == self._surveyed and None not in prints:
            return self.compare(prints)
        self._surveyed = []
        # Only one rank is asked for each distinct structure.
        speakers: dict[bytes, int] = {}
        for rank, (structure, _) in enumerate(self._digests):
            speakers.setdefault(structure, rank)
        return {"speakers": list(speakers.values())}

    def describe(self, reports: Sequence[Any]) -> dict[str, Any]:
        numbers: dict[bytes, int] = {}
        holdings = [
            plan.Holding(numbers.setdefault(digests[0], len(numbers)), *holding)
            for digests, (_, holding) in zip(self._digests, reports, strict=True)
        ]
        structures = [records.unpack(structure) for structure, _ in reports if structure]
        self._survey = survey = plan.survey(structures, holdings)
        self._differ = None
        masks = []
        for structure, shared in zip(structures, survey.shared, strict=True):
            mask = np.zeros(len(structure), dtype=bool)
            mask[shared] = True
            masks.append(np.packbits(mask).tobytes())
        return dict(zip((digest.hex() for digest in numbers), masks, strict=True))

    def compare(self, fingerprints: Sequence[bytes]) -> dict[str, Any]:
        assert self._survey is not None
        attempt = self._begin(self._step)
        differ = plan.differing(self._survey, fingerprints)
        if differ == self._differ:
            return {"attempt": attempt}
        manifest = records.encode_manifest(plan.place(self._survey, differ))
        if len(manifest) > records.MAX_RECORD_BYTES:
            raise UnsupportedStateError(
                f"The state has too many parts: its manifest takes {len(manifest) >> 20} MiB. "
                "Nothing was written. Stack small tensors into larger ones."
            )
        self.manifest, self._differ, self._surveyed = manifest, differ, self._digests
        return {"attempt": attempt, "manifest": manifest}


class Planning:
    """Every rank's side. A save takes three rounds if any structure is new, and otherwise one."""

    def __init__(self, channel: Channel, begin: Callable[[int], str]) -> None:
        self._channel = channel
        self.planner = Planner(begin)
        self._digests: tuple[bytes, bytes] | None = None
        self._shared: list[int] = []
        self.manifest: Manifest | None = None
        self.duties: list[tuple[int, int, list[Box]]] = []

    def agree(self, prepare: Callable[[], tuple[int, Described]]) -> str:
        """Return the attempt's name, with `manifest` and `duties` brought up to date.

        `prepare` gives the step and the state. If it raises on any rank, this raises on all.
        """
        state: Described
        structure = b""
        digests = (b"", b"")

        def fingerprints() -> bytes:
            return struct.pack(f"<{len(self._shared)}Q", *state.fingerprints(self._shared))

        def report() -> Any:
            nonlocal state, structure, digests
            step, state = prepare()
            structure = records.pack(state.nodes)
            pieces = records.pack(state.holding)
            digests = xxhash.xxh3_128_digest(structure), xxhash.xxh3_128_digest(pieces)
            return step, digests, fingerprints() if digests == self._digests else None

        answer = self._channel.agree("save", report, self.planner.open)
        if "speakers" in answer:
            self._digests = None
            speaks = self._channel.rank in answer["speakers"]
            masks = self._channel.agree(
                "describe",
                lambda: (structure if speaks else None, state.holding),
                self.planner.describe,
            )
            mask = np.unpackbits(np.frombuffer(masks[digests[0].hex()], dtype=np.uint8))
            self._shared = np.flatnonzero(mask).tolist()
            answer = self._channel.agree("compare", fingerprints, self.planner.compare)
        if "manifest" in answer:
            self._digests = None
            size = self._channel.size
            self.manifest = records.decode_manifest(answer["manifest"], "The new manifest", size)
            self.duties = plan.duties(self.manifest, self._channel.rank, state.nodes)
            self._digests = digests
        return answer["attempt"]
