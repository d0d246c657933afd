"""Chooses the checkpoint to read, for a restore and for `load`, `export` and `verify` alike."""

from __future__ import annotations

from typing import NamedTuple

from shardkeep.errors import CorruptCheckpointError, StorageError, some
from shardkeep.schema import Commit
from shardkeep.shard_io import catalog, history
from shardkeep.shard_io.storage.place import Place

_MOST_RESTARTS = 100


class Choice(NamedTuple):
    folder: Place
    commit: Commit


class Chooser:
    """Offers the newest commit, or the newest of a step, and another each time that one fails.

    A checkpoint fails if it is damaged, or if a live job deletes it while it is being read. After
    a deletion the search starts over. After damage it goes down the newest commit's line if
    `falls_back`, and otherwise ends in an error that names the older ones on that line.
    """

    def __init__(self, source: Place, step: int | None, *, falls_back: bool) -> None:
        self.damage: dict[str, str] = {}
        """What was wrong with each checkpoint that was passed over, by its URL."""
        self._source = source
        self._step = step
        self._falls_back = falls_back
        self._found: list[catalog.Listed] = []
        self._chosen = catalog.Listed(source)
        self._restarts = 0

    def choose(self) -> Choice | None:
        """A commit whose files are all there. None if the source holds no commit at all."""
        while found := catalog.candidates(self._source, self._step):
            self._found = found
            untried = self._untried(
                history.fallbacks(self._source, found) if self.damage else found
            )
            if not untried:
                raise self._none_left()
            self._chosen = listed = untried[0]
            try:
                catalog.check_files(listed.place, listed.intact_commit())
                return Choice(listed.place, listed.intact_commit())
            except CorruptCheckpointError as error:
                self.reject(str(error))
        return None

    def reject(self, failure: str, *, missing_elsewhere: bool = False) -> None:
        """Say why the last choice failed. `missing_elsewhere`: another rank missed a file."""
        folder, commit = self._chosen.place, self._chosen.commit
        listed_here = missing_elsewhere and catalog.MANIFEST in folder.list()
        whole_here = listed_here and commit and not catalog.absent_files(folder, commit.shards)
        if not catalog.look(folder).committed:
            self._start_over()
        elif whole_here:
            raise StorageError(
                f"{self._source} is not shared: rank 0 sees files there that other ranks do "
                f"not. {failure} Use a file system that all nodes mount, or an object store."
            )
        elif self._falls_back:
            self.damage[folder.url] = failure
        else:
            older = history.fallbacks(self._source, self._found)[1:] or self._twins()
            names = some(listed.place for listed in older)
            hint = f" Older checkpoints, newest first: {names}." if older else ""
            raise CorruptCheckpointError(f"{failure}{hint}")

    def _untried(self, found: list[catalog.Listed]) -> list[catalog.Listed]:
        return [listed for listed in found if listed.place.url not in self.damage]

    def _twins(self) -> list[catalog.Listed]:
        """The earlier saves of the step that was asked for, newest first."""
        found = [] if self._step is None else catalog.candidates(self._source, None)
        failed = {listed.place.url for listed in self._found}
        return [it for it in found if it.step == self._step and it.place.url not in failed]

    def _none_left(self) -> CorruptCheckpointError:
        damage = " ".join(list(self.damage.values())[:3])
        if others := [listed.place.name for listed in self._untried(self._found)]:
            return CorruptCheckpointError(
                f"No intact checkpoint is left on the line of the newest in {self._source}. "
                f"{damage} These were abandoned, or are of another run: {some(others)}. To go on "
                "from one of them, pass its `step=`."
            )
        if twins := self._untried(self._twins()):
            return CorruptCheckpointError(
                f"The newest checkpoint of step {self._step} in {self._source} is not intact. "
                f"{damage} That step was saved before, in {some(it.place for it in twins)}. To "
                "read such a checkpoint, pass its path to `shardkeep.restore`."
            )
        return CorruptCheckpointError(
            f"No intact checkpoint{'' if self._step is None else ' of that step'} is left "
            f"in {self._source}. {damage}"
        )

    def _start_over(self) -> None:
        self._restarts += 1
        if self._restarts >= _MOST_RESTARTS:
            raise StorageError(
                f"A job that saves to {self._source} deleted {self._restarts} checkpoints in a row "
                "while they were being read. Stop that job, or have it keep more of them."
            )
