"""Which checkpoint is the Trainer's `best_model_checkpoint`.

The Trainer takes each save for done. Ours may fail or diverge later, so each save that competes
stores its score as the metric `BEST`, and the best is chosen among those that have committed.
"""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.schema import Checkpoint
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface.trainer.finding import CheckpointFinder, is_stock

BEST = "best_metric"
"""The metric that `keep_best` ranks by."""


@dataclasses.dataclass(frozen=True)
class BestCheckpoint:
    """Only rank 0 calls its methods."""

    checkpointer: Checkpointer
    finder: CheckpointFinder
    is_higher_better: bool

    def choose(self, recorded: str | None, step: int | None, tip: Checkpoint | None) -> str | None:
        """Return the folder of the best checkpoint in the lineage of `tip`, or of the last save.

        `recorded` and `step` are the Trainer's `best_model_checkpoint` and `best_global_step`.
        `recorded` wins if it is a stock folder or lies in another root, and the lineage has no
        checkpoint of that step.
        """
        finder = self.finder
        lineage = runs.lineage_of(self.checkpointer, finder.locate(tip.path) if tip else None)
        healthy = (it for it in reversed(lineage) if not finder.passes_over(it))
        scored = [it for it in healthy if it.metrics.get(BEST) is not None]
        if recorded and all(it.step != step for it in scored):
            path = finder.checkpoint_of(recorded)
            is_in_lineage = os.path.basename(path) in (os.path.basename(it.path) for it in scored)
            if not is_in_lineage and (is_stock(recorded) or runs.listed(finder.locate(path))):
                return recorded
        if not scored:
            return None
        best = (max if self.is_higher_better else min)(scored, key=lambda it: it.metrics[BEST])
        return finder.folder_of(best.path) or best.path

    def step_and_score(self, path: str) -> tuple[int | None, float | None]:
        """Read them from a checkpoint that `choose` has returned."""
        if is_stock(path):
            state = json.loads(Path(path, TRAINER_STATE_NAME).read_bytes())
            return state["global_step"], state["best_metric"]
        step, checkpoint = runs.listed(self.finder.locate(self.finder.checkpoint_of(path)))[0]
        return step, checkpoint.metrics.get(BEST) if checkpoint else None
