"""The checkpoints of one call of `Trainer.train`: where it resumes from, and which is the best."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer import TRAINER_STATE_NAME

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.schema import DIVERGED, Checkpoint
from shardkeep.errors import CorruptCheckpointError, UsageError
from shardkeep.launch import _core
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface import stock_folders

BEST = "best_metric"
"""The metric that `keep_best` ranks by. Only the checkpoints that compete have it."""
METADATA = "trainer"
AUTO = "auto"
"""A value of `resume_from_checkpoint`: resume if there is any checkpoint, or else start anew."""


class ResumePoint(NamedTuple):
    """What a run resumes from."""

    path: str
    is_stock: bool
    """Whether it is a `checkpoint-N` folder that transformers' own Trainer wrote."""
    step: int | None = None
    batch_size: int | None = None
    frozen: Sequence[str] = ()
    """The names of the frozen weights that the checkpoint stores beside its adapters."""


class RunCheckpoints:
    """Owns the Checkpointer of one `train()`. Every rank must make the same calls."""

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
        if not self._limit:  # Keep every step, since `keep_best` alone would delete the others.
            options["keep_every"] = 1 if args.metric_for_best_model else None
        root = folder if root is None else root
        self.checkpointer = Checkpointer(root, keep_last=self._limit, **options)
        runs.count_the_best(self.checkpointer)
        self.may_lose_saves = bool(options.get("max_failures"))
        self.lost_best = False
        """Whether the save of a best model has failed, under `max_failures`."""
        self.diverged_steps: set[int] = set()
        """Those of this call's saves."""
        self._checks_finite = options.get("check_finite", True)
        self._folder = folder
        self._is_rank_0 = args.process_index == 0
        self._storage_options = options.get("storage_options")
        self._root = runs.locate_for(self.checkpointer, None)

    def find(self, wanted: Any, *, continues: bool) -> ResumePoint | None:
        """Resolve `resume_from_checkpoint` on rank 0, for all ranks. None means a new run."""
        if wanted is None or wanted is False:
            return None
        wanted = wanted.path if isinstance(wanted, Checkpoint) else wanted
        if wanted is not True and not isinstance(wanted, str | os.PathLike):
            raise UsageError(
                f'`resume_from_checkpoint` is a bool, "auto" or a path, not {wanted!r}.'
            )
        path = None if wanted in (True, AUTO) else os.fspath(wanted)

        def find_on_rank_0(launches: list[Any]) -> tuple[ResumePoint | None, list[str]]:
            warnings: list[str] = []
            runs.note_resume_wanted(self.checkpointer)
            step = self._step_named_by(path) if path and continues else None
            if step is not None:
                warnings += runs.note_named_resume(self.checkpointer, step, launches)
            if warnings:
                return self._find(None, warnings), warnings
            is_new = wanted == AUTO and not (
                runs.listed(self._root) or stock_folders.find_all(self._folder)
            )
            return None if is_new else self._find(path, warnings), warnings

        start, warnings = runs.agree(self.checkpointer, "find", runs.this_launch(), find_on_rank_0)
        runs.announce(self.checkpointer, warnings)
        return ResumePoint(*start) if start else None

    def _step_named_by(self, path: str) -> int | None:
        """The step at which a path begins the run. None if it asks for this run's newest."""
        location = self._locate(path)
        if self._is_output_dir(path) or location.url == self._root.url:
            return None
        # The name comes first, because retention may have deleted the checkpoint by now.
        steps = [stock_folders.step_of(path), runs.step_in_name(location)]
        if steps == [None, None]:
            steps = [step for step, _ in runs.listed(location)]
            steps += [*map(stock_folders.step_of, stock_folders.find_all(path)), 0]
        return next(step for step in steps if step is not None)

    def _is_output_dir(self, path: str) -> bool:
        return os.path.realpath(path) == os.path.realpath(self._folder)

    def _find(self, path: str | None, warnings: list[str]) -> ResumePoint:
        if path and self._is_output_dir(path):
            path = None
        location = self._locate(path)
        commits, folder = runs.listed(location), runs.local_path(location) if path else self._folder
        if path and folder and not commits and (step := stock_folders.step_of(path)) is not None:
            # The path is `checkpoint-N` but not a link of ours, so look for step N in its parent.
            parent = os.path.dirname(os.path.abspath(path))
            root = self._root if self._is_output_dir(parent) else self._locate(parent)
            of_step = [it for at, it in runs.listed(root) if at == step]
            if of_step and not self._is_stock_newer(Path(folder), of_step[0]):
                return _resume_point(root.url, step, of_step)
        if path and folder and not commits and _is_one_checkpoint(Path(folder)):
            if problem := self._damage_in(Path(folder)):
                raise CorruptCheckpointError(
                    f"{problem} Pass `resume_from_checkpoint=True` for the newest whole checkpoint."
                )
            return ResumePoint(folder, True)

        stock, problems = stock_folders.find_all(folder) if folder else [], []
        healthy = [(at, it) for at, it in commits if not self._passes_over(it)]
        if healthy:  # Consider only stock folders that were written after our newest checkpoint.
            step, newest = healthy[0]
            later = (it for it in stock if (stock_folders.step_of(it) or 0) > (step or 0))
            stock = [it for it in later if self._is_stock_newer(it, newest)]
        start = _resume_point(location.url, None, [it for _, it in commits]) if commits else None
        for candidate in stock:
            if not (problem := self._damage_in(candidate)):
                start = ResumePoint(str(candidate), True)
                break
            problems.append(problem)
        if start is None:  # Callers of stock Trainer expect a ValueError, which this is.
            raise UsageError(
                " ".join([f"No valid checkpoint found in {location}.", *problems[:3]])
                + " Check the path, or leave out `resume_from_checkpoint` to begin a new run."
            )
        if problems:
            warnings.append(f"Fell back to {start.path}, past damage: {' '.join(problems[:3])}")
        if start.is_stock and commits and not healthy:
            warnings.append(f"Fell back to {start.path}, since step {commits[0][0]} has diverged.")
        return start

    def _passes_over(self, checkpoint: Checkpoint | None) -> bool:
        return bool(self._checks_finite and checkpoint and DIVERGED in checkpoint.marks)

    def _locate(self, path: str | None) -> Any:
        return runs.locate_for(self.checkpointer, path, self._storage_options)

    def _damage_in(self, folder: Path) -> str | None:
        return stock_folders.damage_in(folder, lambda part: runs.damage_in(self.checkpointer, part))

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
        check: Callable[[dict[str, Any]], None] | None = None,
    ) -> Checkpoint:
        """Restore all of `needed`, and those entries of `optional` that the checkpoint has.

        `check` is given the checkpoint's metadata, and may refuse it before anything is changed.
        """

        def entries(metadata: dict[str, Any]) -> list[str]:
            if METADATA not in metadata:
                raise UsageError(
                    f"ShardkeepTrainer did not write {path}, so it holds no state of a Trainer. "
                    "To start from its weights, pass it to `shardkeep.restore` before `train()`."
                )
            if check:
                check(metadata[METADATA])
            return [*needed, *(name for name in optional if name in metadata[METADATA]["entries"])]

        location, state = self._locate(path), needed | optional
        return runs.restore(
            self.checkpointer, location, state, entries, step=step, continues=continues
        )

    def files_of(self, start: ResumePoint) -> dict[str, bytes]:
        """Read only the checkpoint's small files, ahead of the full restore."""
        files: dict[str, bytes] = {}
        read = self.restore(start.path, {"files": files}, {}, step=start.step, continues=False)
        return self.merge_files(files, read)

    def merge_files(self, files: dict[str, bytes], checkpoint: Checkpoint) -> dict[str, bytes]:
        """Return the files of all ranks, as a shared folder would have shown them."""
        if checkpoint.world_size != _core.world_size(self.checkpointer):
            return files  # The restore gave every rank all the files.

        def union(reports: list[dict[str, bytes]]) -> dict[str, bytes]:
            return {name: data for report in reversed(reports) for name, data in report.items()}

        return runs.agree(self.checkpointer, "files", files, union)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        *,
        metrics: dict[str, Any],
        metadata: dict[str, Any],
        on_best: Callable[[str], None] | None,
    ) -> None:
        """For a best model, pass `on_best`. It gets the path if the save commits as healthy."""

        def on_done(future: Future[Checkpoint]) -> None:
            if future.cancelled() or future.exception():
                self.lost_best |= on_best is not None
                return
            if DIVERGED in future.result().marks:
                self.diverged_steps.add(step)
                return
            path = future.result().path
            if on_best:
                on_best(path)
            if self._is_rank_0 and self._root.is_on_disk:
                stock_folders.remove_dead_links(self._folder)
                stock_folders.link(self._folder, step, self._locate(path).path)

        future = self.checkpointer.save(step, state, metrics=metrics, metadata={METADATA: metadata})
        future.add_done_callback(on_done)

    def best(
        self, recorded: str | None, step: int | None, newest: Checkpoint | None = None
    ) -> str | None:
        """Return the best checkpoint in the lineage of `newest`, by default of the last save.

        `recorded` and `step` are the Trainer's `best_model_checkpoint` and `best_global_step`.
        `recorded` wins if it is a stock folder or lies in another root, and the lineage has no
        checkpoint of that step.
        """

        def choose(_: object) -> str | None:
            lineage = runs.lineage_of(
                self.checkpointer, self._locate(newest.path) if newest else None
            )
            healthy = (it for it in reversed(lineage) if not self._passes_over(it))
            scored = [it for it in healthy if it.metrics.get(BEST) is not None]
            is_in_lineage = any(it.step == step or it.path == recorded for it in scored)
            if recorded and not is_in_lineage and self._exists(recorded):
                return recorded
            pick = max if self._is_higher_better else min
            return pick(scored, key=lambda it: it.metrics[BEST]).path if scored else None

        self.checkpointer.wait()
        return runs.agree(self.checkpointer, "best", None, choose)

    def step_and_score(self, path: str) -> tuple[int | None, float | None]:
        """Of a checkpoint that `best` has returned."""

        def read(_: object) -> tuple[int | None, float | None]:
            if is_stock(path):
                state = json.loads(Path(path, TRAINER_STATE_NAME).read_bytes())
                return state["global_step"], state["best_metric"]
            step, checkpoint = runs.listed(self._locate(path))[0]
            return step, checkpoint.metrics.get(BEST) if checkpoint else None

        step, score = runs.agree(self.checkpointer, "score", None, read)
        return step, score

    def _exists(self, path: str) -> bool:
        return is_stock(path) or bool(runs.listed(self._locate(path)))

    def drop_all_but_best(self) -> None:
        if self._limit == 1 and not self.diverged_steps:  # Or the last healthy one would go.
            checkpointer = self.checkpointer
            runs.agree(checkpointer, "trim", None, lambda _: runs.keep_only_the_best(checkpointer))

    def __enter__(self) -> RunCheckpoints:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.checkpointer.__exit__(kind, error, traceback)
        if self._is_rank_0:
            stock_folders.remove_dead_links(self._folder)


def is_stock(path: str) -> bool:
    return stock_folders.written_at(Path(path)) > 0


def _is_one_checkpoint(folder: Path) -> bool:
    """Tell a checkpoint from an `output_dir`, in which `save_state` leaves the same JSON file."""
    is_named = stock_folders.step_of(folder) is not None and folder.is_dir()
    return is_named or (is_stock(str(folder)) and not stock_folders.find_all(str(folder)))


def _resume_point(path: str, step: int | None, checkpoints: list[Checkpoint | None]) -> ResumePoint:
    """Take what must be known before the restore from the newest intact commit record."""
    newest = next(filter(None, checkpoints), None)
    metadata = newest.metadata.get(METADATA, {}) if newest else {}
    return ResumePoint(path, False, step, metadata.get("batch_size"), metadata.get("frozen", ()))
