"""A checkpoint manager for torchtitan 0.3.0. Copy it, and name it in your config function:

    config.checkpoint = ShardkeepManager.Config(enable=True, interval=500)

A run that torchtitan's own manager has saved goes on from its newest `step-N` folder.
"""

import re
from dataclasses import dataclass

from torchtitan.components.checkpointer import BaseCheckpointManager
from torchtitan.tools import filesystem

import shardkeep

UNSUPPORTED = ("last_save_model_only", "last_save_in_hf", "initial_load_in_hf")


class ShardkeepManager(BaseCheckpointManager):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseCheckpointManager.Config):
        last_save_model_only: bool = False
        check_finite: bool = True

    def __init__(
        self, config, *, dataloader, model_parts, optimizers, lr_schedulers, states, **others
    ):
        self.enable, self.save_future = config.enable, None
        if not self.enable:
            return
        if asked := [name for name in UNSUPPORTED if getattr(config, name)]:
            raise shardkeep.UsageError(
                f"checkpoint.{asked[0]} is not supported. Use `shardkeep export` for the weights, "
                "and torchtitan's scripts to convert to and from Hugging Face's names."
            )
        self.config, self.folder = config, filesystem.join(others["base_folder"], config.folder)
        self.state = states | {
            "model": shardkeep.Stages(*model_parts),
            "optimizer": optimizers,
            "lr_scheduler": lr_schedulers,
            "dataloader": dataloader,
        }
        # A folder of its own, because torchtitan's manager deletes whatever is named `step-N`.
        self.root = filesystem.join(self.folder, "shardkeep")
        keep_last = config.keep_latest_k or None
        self.checkpointer = shardkeep.Checkpointer(
            self.root, keep_last=keep_last, check_finite=config.check_finite
        )

    def _save(self, curr_step, last_step=False):
        config = self.config
        is_first = curr_step == 1 and config.enable_first_step_checkpoint
        if config.load_only or not (last_step or is_first or curr_step % config.interval == 0):
            return False
        self.save_future = self.checkpointer.save(curr_step, self._wanted(curr_step == 0, ()))
        if last_step:
            self._wait_for_saving()
        return True

    def _load(self, step=-1):
        config, theirs = self.config, self._torchtitans_steps()
        ours = shardkeep.checkpoints(self.root, all=True)
        if step == -1:
            # Step 0 is a seed checkpoint, of which only the weights count.
            usable = [it for it in ours if not it.marks & {"abandoned", "damaged", "diverged"}]
            if self._resume(None, is_seed=bool(usable) and usable[-1].step == 0):
                return True
            step = max(theirs, default=-1)
        if step in theirs and all(it.step != step for it in ours):
            wanted = self._wanted(step == 0, config.exclude_from_loading)
            self._restore(filesystem.join(self.folder, f"step-{step}"), wanted)
        elif step != -1:
            self._resume(step, is_seed=step == 0)
        elif config.initial_load_path:
            wanted = self._wanted(config.initial_load_model_only, config.exclude_from_loading)
            self._restore(config.initial_load_path, wanted)
        return step != -1 or bool(config.initial_load_path)

    def _resume(self, step, *, is_seed):
        """`resume` passes over diverged checkpoints, and over `step` after an automatic restart."""
        excluded = self.config.exclude_from_loading
        checkpoint = self.checkpointer.resume(self._wanted(is_seed, excluded), step=step)
        if is_seed and checkpoint.step != 0:
            return self.checkpointer.resume(self._wanted(False, excluded))
        return checkpoint

    def _restore(self, source, wanted):
        """torchtitan has the model's keys beside the other entries, which must not pass for its."""
        others = self.state.keys() - wanted.keys()

        def if_wanted(path):
            return None if path.split("/")[0] in others else path

        shardkeep.restore(source, wanted, rename=if_wanted if others else None)

    def _wanted(self, only_model, excluded):
        if unknown := set(excluded) - self.state.keys():
            raise shardkeep.UsageError(f"checkpoint.exclude_from_loading: there is no {unknown}.")
        keys = ["model"] if only_model else [key for key in self.state if key not in excluded]
        return {key: self.state[key] for key in keys}

    def _torchtitans_steps(self):
        """DCP writes `.metadata` last, so a folder without it is a save that did not finish."""
        names = filesystem.listdir(self.folder) if filesystem.isdir(self.folder) else []
        return [
            int(match[1])
            for name in names
            if (match := re.fullmatch(r"step-(\d+)", name))
            and filesystem.isfile(filesystem.join(self.folder, f"{name}/.metadata"))
        ]

    def _maybe_wait_for_staging(self):
        """`Checkpointer.save` returns only once it has copied the state."""

    def _wait_for_saving(self):
        self.save_future = None
        self.checkpointer.wait()

    def _close(self):
        self.checkpointer.close()
