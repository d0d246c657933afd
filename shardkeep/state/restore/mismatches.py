"""What matching finds out: how a state and a checkpoint differ, and what deserves a warning."""

from __future__ import annotations

from dataclasses import dataclass, field

from shardkeep.errors import some


@dataclass(frozen=True)
class Mismatches:
    """How one rank's state and a checkpoint differ. The ranks put theirs together."""

    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Path -> what it is in the checkpoint, and what it is here."""
    taken: set[int] = field(default_factory=set)
    passed_over: set[int] = field(default_factory=set)
    """Nodes that this rank has no place for. They are unexpected unless another rank takes them."""
    guided: set[int] = field(default_factory=set)
    """Nodes in an object's state for which the live object has a key."""
    strangers: list[tuple[str, bool]] = field(default_factory=list)
    """For each module with no key in the checkpoint: what to say, and whether an option fits."""


@dataclass(frozen=True)
class RestoreWarnings:
    """Where a restore that succeeds gives something other than just what was saved."""

    lossy: list[str] = field(default_factory=list)
    untied: list[str] = field(default_factory=list)
    gathered: list[str] = field(default_factory=list)
    left: dict[str, int] = field(default_factory=dict)
    """Per-rank state that stays as it was, with the number of ranks that saved it."""
    lacking: dict[str, str] = field(default_factory=dict)
    """Values that come back as plain data, with the classes that the live state lacks."""
    altered: list[str] = field(default_factory=list)
    """Tensors that their object changed as it loaded. This and the rest are known only then."""
    half_restored: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)

    def warnings(self, world_size: int) -> list[str]:
        lacking = [f"{path} ({kinds})" for path, kinds in self.lacking.items()]
        savers = next(reversed(self.left.values()), 0)
        sentences = [
            (
                self.lossy,
                "Precision may be lost in casting {}. Use the saved dtype for an exact restore.",
            ),
            (
                self.altered,
                "{} was restored in place, and then changed by its object's `load_state_dict`. If "
                "that resets the tensor before copying into it, make it stop.",
            ),
            (
                self.untied,
                "{} were tied when saved, and are not here. Each has the saved value; tie them "
                "again, or they will drift apart.",
            ),
            (
                list(self.left),
                "Not restored, and left as it was: {}. It is each rank's own, saved by "
                f"{savers} ranks, and this job has {world_size}.",
            ),
            (
                self.half_restored,
                "The tensors of {} were filled in place, and then its object did not load it. For "
                "a fresh optimizer, clear its `state`.",
            ),
            (
                self.unsaved,
                "These non-persistent buffers differ from the saving job's, and no checkpoint "
                "holds them: {}. Compute them again, as is needed after `to_empty`, or make them "
                "persistent.",
            ),
            (
                self.gathered,
                "{} was sharded, and is restored whole because the state has no sharded tensor "
                "there. Create one before restoring.",
            ),
            (
                lacking,
                "Restored as plain data, because no class is imported by name: {}. Put an instance "
                "of the class in the state before restoring.",
            ),
        ]
        return [sentence.format(some(names)) for names, sentence in sentences if names]
