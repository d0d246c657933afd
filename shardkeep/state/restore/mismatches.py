"""What matching finds out: how a state and a checkpoint differ, and what deserves a warning."""

from __future__ import annotations

from dataclasses import dataclass, field

from shardkeep.common.schema import Shape
from shardkeep.errors import some
from shardkeep.state.shards import fits_in

_LOSSY = "Precision may be lost in casting {}.", "Use the saved dtype for an exact restore."
_UNTIED = (
    "{} were tied when saved, and are not here.",
    "Tie them again, or they will drift apart.",
)
_UNSAVED_BUFFERS = (
    "These non-persistent buffers differ from the saving job's, and no checkpoint holds them: {}.",
    "Compute them again, as is needed after `to_empty`, or make them persistent.",
)
_GATHERED = (
    "{} was sharded, and is restored whole because the state has no sharded tensor there.",
    "Create one before restoring.",
)
_LACKING = (
    "These come back only as plain data, because no class is imported by name: {}.",
    "Put an instance of the class in the state before restoring, or the class in "
    "`torch.serialization.add_safe_globals`.",
)


@dataclass(frozen=True)
class Mismatches:
    """How one rank's state differs from a checkpoint. The ranks' results are then combined."""

    missing: list[str] = field(default_factory=list)
    mismatched: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By path: a description of the saved value, and one of the live value."""
    taken: set[int] = field(default_factory=set)
    passed_over: set[int] = field(default_factory=set)
    """Entries that this rank has no live key for.

    They are unexpected unless another rank takes them.
    """
    has_live_key: set[int] = field(default_factory=set)
    """Entries in the state of an object or a module for which the live one has a key."""
    withheld: set[int] = field(default_factory=set)
    """Tensors with no live key that custom loading code is not given, as its module is sharded."""
    hints: list[tuple[str, bool]] = field(default_factory=list)
    """Hints for modules whose keys are not found, each with whether it names an option that fits.
    """
    remedies: dict[str, str] = field(default_factory=dict)
    """By path, what to do about some of `mismatched`."""

    def add(self, path: str, there: str, here: str, remedy: str) -> None:
        self.mismatched[path] = (there, here)
        self.remedies[path] = remedy

    def add_shapes(self, path: str, saved: Shape, live: Shape) -> None:
        self.mismatched[path] = (f"has shape {saved}", str(live))
        if fits_in(saved, live):
            self.remedies[path] = "If a tensor is meant to be larger, name it in `grow=`."


@dataclass
class LoadReport:
    """The paths that custom loading code did not take. They are known only once that has run."""

    is_strict: bool
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """Saved tensors that an object's `load_state_dict` has ignored."""
    details: list[str] = field(default_factory=list)
    """Sentences on those of `mismatched` whose shapes are known."""

    def explain(self) -> str:
        """Empty if everything was taken."""
        kinds = {
            "Missing": self.missing,
            "Unexpected": self.unexpected,
            "Of another shape": self.mismatched,
        }
        found = [f"{kind}: {some(paths, 10)}." for kind, paths in kinds.items() if paths]
        if found:
            found = ["A module's own loading code has run.", *found, *self.details[:1]]
        if self.unused:
            found.append(
                f"An object's `load_state_dict` has ignored {some(self.unused, 10)}. It is given "
                "new tensors, as from `torch.load`, and must copy or keep them."
            )
        return " ".join(found)


@dataclass(frozen=True)
class RestoreWarnings:
    """The paths at which a successful restore gives something other than exactly what was saved."""

    lossy: list[str] = field(default_factory=list)
    lossy_data: list[str] = field(default_factory=list)
    """The same for tensors that are neither parameters nor optimizer state. None is refused."""
    untied: list[str] = field(default_factory=list)
    gathered: list[str] = field(default_factory=list)
    lacking: dict[str, str] = field(default_factory=dict)
    """Values that come back as plain data, with the classes that the live state lacks."""
    unsaved_buffers: list[str] = field(default_factory=list)
    """Non-persistent buffers that differ from the saving job's. They are known after the load."""

    def warnings(self) -> list[str]:
        sentences = [
            (self.lossy + self.lossy_data, *_LOSSY),
            (self.untied, *_UNTIED),
            (self.unsaved_buffers, *_UNSAVED_BUFFERS),
            (self.gathered, *_GATHERED),
            (self._lacking(), *_LACKING),
        ]
        return [
            f"{what.format(some(names))} {remedy}" for names, what, remedy in sentences if names
        ]

    def refusals(self, *, is_training: bool) -> list[tuple[str, str]]:
        """Those of the warnings that a strict restore raises, each with its remedy.

        A state with no optimizer continues no training, so it may cast and untie its weights.
        """
        sentences = [(self._lacking(), *_LACKING)]
        if is_training:
            sentences += [(self.lossy, *_LOSSY), (self.untied, *_UNTIED)]
        return [(what.format(some(names)), remedy) for names, what, remedy in sentences if names]

    def _lacking(self) -> list[str]:
        return [f"{path} ({kinds})" for path, kinds in self.lacking.items()]
