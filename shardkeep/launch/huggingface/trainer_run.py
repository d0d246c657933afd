"""The checkpoints of one call of `Trainer.train`: where it resumes from, and which is the best."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.schema import Checkpoint
from shardkeep.errors import CorruptCheckpointError, UsageError
from shardkeep.launch import _core
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface import stock_folders

BEST = "best_metric"
"""The metric of the checkpoints that compete for being the best."""
METADATA = "trainer"
AUTO = "auto"
"""As `resume_from_checkpoint`: True if there is any checkpoint, and False otherwise."""


class Start(NamedTuple):
    """What a run resumes from."""

    path: str
    is_stock: bool
    step: int | None = None
    batch_size: int | None = None
    frozen: Sequence[str] = ()
    """The frozen weights that it holds beside its adapters."""


class Run:
    """It owns the Checkpointer. Every rank makes the same calls."""

    def __init__(self, args: Any, folder: str, options: Mapping[str, Any]) -> None:
        """`folder` is `output_dir`, or a trial's folder in that."""
        options, trial = dict(options), os.path.relpath(folder, args.output_dir)
        root = options.pop("root", None)
        if root is not None and trial != ".":
            root = f"{os.fspath(root).rstrip('/')}/{trial}"
        self._limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        self._is_higher_better = bool(args.greater_is_better)
        if args.metric_for_best_model:
            options["keep_best"] = BEST, "max" if self._is_higher_better else "min", 1
        if not self._limit:  # Keep all: any other rule on its own would delete the rest.
            options["keep_every"] = 1 if args.metric_for_best_model else None
        root = folder if root is None else root
        self.checkpointer = Checkpointer(root, keep_last=self._limit, **options)
        runs.count_the_best(self.checkpointer)
        self.may_lose_saves = bool(options.get("max_failures"))
        self.lost_best = False
        """Whether the save of a best model has failed, under `max_failures`."""
        self._folder = folder
        self._leads = args.process_index == 0
        self._storage_options = options.get("storage_options")
        self._root = runs.place_of(self.checkpointer, None)

    def find(self, wanted: Any) -> Start | None:
        """Where `resume_from_checkpoint` leads, as rank 0 sees it. None is a new run."""
        if wanted is None or wanted is False:
            return None
        wanted = wanted.path if isinstance(wanted, Checkpoint) else wanted
        if wanted is not True and not isinstance(wanted, str | os.PathLike):
            raise UsageError(
                f'`resume_from_checkpoint` is a bool, "auto" or a path, not {wanted!r}.'
            )
        path = None if wanted in (True, AUTO) else os.fspath(wanted)

        def look(_: object) -> tuple[Start | None, list[str]]:
            warnings: list[str] = []
            is_new = wanted == AUTO and not (
                runs.listed(self._root) or stock_folders.within(self._folder)
            )
            return None if is_new else self._find(path, warnings), warnings

        start, warnings = runs.agree(self.checkpointer, "find", None, look)
        runs.announce(self.checkpointer, warnings)
        return Start(*start) if start else None

    def _find(self, path: str | None, warnings: list[str]) -> Start:
        if path and os.path.realpath(path) == os.path.realpath(self._folder):
            path = None
        place = self._place(path)
        commits, folder = runs.listed(place), runs.local_path(place) if path else self._folder
        if path and folder and not commits and (step := stock_folders.step_of(path)) is not None:
            # Stock Trainer's name for a step, where there is no link of that name.
            above = os.path.dirname(os.path.abspath(path))
            is_here = os.path.realpath(above) == os.path.realpath(self._folder)
            root = self._root if is_here else self._place(above)
            twins = [it for at, it in runs.listed(root) if at == step]
            if twins and not self._is_stock_newer(Path(folder), twins[0]):
                return _start(root.url, step, twins)
        if path and folder and not commits and _is_one_checkpoint(Path(folder)):
            if flaw := self._flaw(Path(folder)):
                raise CorruptCheckpointError(
                    f"{flaw} Pass `resume_from_checkpoint=True` for the newest whole checkpoint."
                )
            return Start(folder, True)

        stock, flaws = stock_folders.within(folder) if folder else [], []
        if commits:  # The run may have gone back to stock Trainer since.
            step, newest = commits[0]
            later = (it for it in stock if (stock_folders.step_of(it) or 0) > (step or 0))
            stock = [it for it in later if self._is_stock_newer(it, newest)]
        start = _start(place.url, None, [it for _, it in commits]) if commits else None
        for candidate in stock:
            if not (flaw := self._flaw(candidate)):
                start = Start(str(candidate), True)
                break
            flaws.append(flaw)
        if start is None:  # Callers of stock Trainer expect a ValueError, which this is.
            raise UsageError(
                " ".join([f"No valid checkpoint found in {place}.", *flaws[:3]])
                + " Check the path, or leave out `resume_from_checkpoint` to begin a new run."
            )
        if flaws:
            warnings.append(f"Fell back to {start.path}, past damage: {' '.join(flaws[:3])}")
        return start

    def _place(self, path: str | None) -> Any:
        return runs.place_of(self.checkpointer, path, self._storage_options)

    def _flaw(self, folder: Path) -> str | None:
        return stock_folders.flaw(folder, lambda part: runs.damage_in(self.checkpointer, part))

    @staticmethod
    def _is_stock_newer(folder: Path, ours: Checkpoint | None) -> bool:
        return ours is not None and stock_folders.written_at(folder) > ours.created.timestamp()

    def restore(
        self,
        path: str,
        needed: dict[str, Any],
        optional: dict[str, Any],
        *,
        step: int | None = None,
        continues: bool,
    ) -> Checkpoint:
        """Of the `optional` entries, those are restored that the checkpoint was saved with."""

        def entries(metadata: dict[str, Any]) -> list[str]:
            if METADATA not in metadata:
                raise UsageError(
                    f"ShardkeepTrainer did not write {path}, so it holds no state of a Trainer. "
                    "To start from its weights, pass it to `shardkeep.restore` before `train()`."
                )
            return [*needed, *(name for name in optional if name in metadata[METADATA]["entries"])]

        place, state = self._place(path), needed | optional
        return runs.restore(
            self.checkpointer, place, state, entries, step=step, continues=continues
        )

    def is_same_size(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.world_size == _core.world_size(self.checkpointer)

    def files_of(self, start: Start) -> dict[str, bytes]:
        """The small files alone, ahead of the restore."""
        files: dict[str, bytes] = {}
        read = self.restore(start.path, {"files": files}, {}, step=start.step, continues=False)
        return self.unite(files, read)

    def unite(self, files: dict[str, bytes], checkpoint: Checkpoint) -> dict[str, bytes]:
        """All the ranks' files, as a shared folder would have shown them."""
        if not self.is_same_size(checkpoint):  # Each rank has been given them all already.
            return files

        def union(reports: list[dict[str, bytes]]) -> dict[str, bytes]:
            return {name: data for report in reversed(reports) for name, data in report.items()}

        return runs.agree(self.checkpointer, "files", files, union)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        metrics: dict[str, Any],
        metadata: dict[str, Any],
        on_best: Callable[[str], None] | None,
    ) -> None:
        """`on_best` is for a best model. It gets the path once, and only if, the save commits."""

        def settle(future: Future[Checkpoint]) -> None:
            if future.cancelled() or future.exception():
                self.lost_best |= on_best is not None
                return
            path = future.result().path
            if on_best:
                on_best(path)
            if self._leads and self._root.is_local:
                stock_folders.remove_dead_links(self._folder)
                stock_folders.link(self._folder, step, self._place(path).path)

        future = self.checkpointer.save(step, state, metrics=metrics, metadata={METADATA: metadata})
        future.add_done_callback(settle)

    def best(
        self, known: str | None, step: int | None, tip: Checkpoint | None = None
    ) -> str | None:
        """The best checkpoint that `tip`, or else the last save, continues.

        The Trainer's own word is the path `known`, and the best model's `step`. The path counts
        if it is a stock folder or in another root, and the line has nothing of that step.
        """

        def choose(_: object) -> str | None:
            line = runs.latest_line(self.checkpointer, self._place(tip.path) if tip else None)
            scored = [it for it in reversed(line) if it.metrics.get(BEST) is not None]
            is_beaten = any(it.step == step or it.path == known for it in scored)
            if known and not is_beaten and self._stands(known):
                return known
            pick = max if self._is_higher_better else min
            return pick(scored, key=lambda it: it.metrics[BEST]).path if scored else None

        self.checkpointer.wait()
        return runs.agree(self.checkpointer, "best", None, choose)

    def _stands(self, path: str) -> bool:
        return is_stock(path) or bool(runs.listed(self._place(path)))

    def drop_all_but_best(self) -> None:
        if self._limit == 1:
            checkpointer = self.checkpointer
            runs.agree(checkpointer, "trim", None, lambda _: runs.keep_only_the_best(checkpointer))

    def __enter__(self) -> Run:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.checkpointer.__exit__(kind, error, traceback)
        if self._leads:
            stock_folders.remove_dead_links(self._folder)


def is_stock(path: str) -> bool:
    return stock_folders.written_at(Path(path)) > 0


def _is_one_checkpoint(folder: Path) -> bool:
    """An `output_dir` may have a trainer_state.json as well, from `save_state`."""
    is_named = stock_folders.step_of(folder) is not None and folder.is_dir()
    return is_named or (is_stock(str(folder)) and not stock_folders.within(str(folder)))


def _start(path: str, step: int | None, checkpoints: list[Checkpoint | None]) -> Start:
    """What must be known before the restore is taken from the newest whole record."""
    newest = next(filter(None, checkpoints), None)
    noted = newest.metadata.get(METADATA, {}) if newest else {}
    return Start(path, False, step, noted.get("batch_size"), noted.get("frozen", ()))
