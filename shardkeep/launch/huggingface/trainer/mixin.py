"""The overrides that make transformers' Trainer keep its checkpoints in a Checkpointer.

The Trainer's own checkpoint code still runs, and so does a subclass's, but it works in a temporary
folder and skips the tensors. `saving.py` stores that folder's small files in the checkpoint, and
`folder_writer.py` then writes the real `checkpoint-N` from the checkpoint.

The Trainer loads the weights, its own state and the optimizer at three different times. A resume
must take all of them from one checkpoint, so it changes the order:

1. `train` finds the checkpoint, and gives the Trainer a temporary folder to resume from.
2. The Trainer calls `_load_from_checkpoint`. `subclasses.py` skips that call, as it is too early.
3. The Trainer calls `_init_training_state`. That creates the optimizer ahead of time, restores
   everything, fills the temporary folder, and then makes the call that was skipped.
4. The Trainer calls `_prepare_for_training`, which returns what step 3 has prepared.
5. The Trainer skips its batches, and calls `_load_rng_state`, which sets the restored generators.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

import shardkeep
from shardkeep.common import arguments
from shardkeep.errors import warn
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface.loading import load_pretrained
from shardkeep.launch.huggingface.meta_models import has_adapters
from shardkeep.launch.huggingface.trainer import (
    finding,
    refusals,
    resuming,
    saved_state,
    saving,
    stock_folders,
    subclasses,
    uploads,
)
from shardkeep.launch.huggingface.trainer.call import TrainCall
from shardkeep.launch.huggingface.trainer.folder_draft import FolderDrafter
from shardkeep.launch.huggingface.trainer.run import RunCheckpoints

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


class ShardkeepTrainerMixin(_Trainer):
    """Puts any Trainer on Shardkeep: `class Mine(ShardkeepTrainerMixin, SFTTrainer)`.

    Args:
        *args, **kwargs: For the Trainer.
        checkpointer_options: For `Checkpointer`, such as `timeout` or `max_failures`. Its `root`
            is `output_dir` unless it is given here.
        hub_files: If False, a `checkpoint-N` folder lacks the weights in the hub's format. That is
            for models which are too large to write twice.

    Raises:
        UsageError: The run could not be saved, as under DeepSpeed, or this transformers' Trainer
            has changed the methods that the mixin relies on.
    """

    # Subclasses have private names of their own, so ours are mangled or contain "shardkeep".
    _shardkeep: TrainCall | None = None
    state: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(ShardkeepTrainerMixin)]:
            refusals.check_class(cls, ShardkeepTrainerMixin)  # Our `__init__` would never run.
        if issubclass(cls, transformers.Trainer):
            subclasses.wrap(cls)

    def __init__(
        self,
        *args: Any,
        checkpointer_options: Mapping[str, Any] | None = None,
        hub_files: bool = True,
        **kwargs: Any,
    ) -> None:
        refusals.check_transformers()
        refusals.check_class(type(self), ShardkeepTrainerMixin)
        self.__checkpointer_options = refusals.check_options(checkpointer_options)
        self.__hub_files = arguments.checked_flag("hub_files", hub_files)
        self.__was_loaded_sharded = False
        super().__init__(*args, **kwargs)
        self.is_distributed_loading_by_transformers = self.__was_loaded_sharded
        if self.__was_loaded_sharded:
            refusals.check_ties(self.model, speaks=self.is_world_process_zero())

    def create_accelerator_and_postprocess(self) -> None:
        refusals.check_arguments(self.args, self.__checkpointer_options, self.__hub_files)
        super().create_accelerator_and_postprocess()
        if self.args.should_save:  # The Trainer would make it by the umask, and lock others out.
            runs.make_folders(os.path.abspath(self.args.output_dir))
        refusals.check_engine(self.accelerator)

    def _validate_args(self) -> None:
        super()._validate_args()
        # The rest of the Trainer's constructor reads this flag only in order to refuse to save a
        # sharded model. Shardkeep can save one, so the flag is hidden until `__init__` ends.
        self.__was_loaded_sharded = self.is_distributed_loading_by_transformers
        self.is_distributed_loading_by_transformers = False

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As `Trainer.train`. It returns once the last save has committed, and has its folder.

        Args:
            resume_from_checkpoint: True for the newest intact checkpoint; "auto" for that, or a new
                run if there is no checkpoint at all; or the path of one, of ours or of stock
                Trainer's, or of a folder of them.
        """
        refusals.check_arguments(self.args, self.__checkpointer_options, self.__hub_files)
        with self._open_shardkeep(trial) as call:
            folder = None
            if start := call.run.finder.find(resume_from_checkpoint, continues=True):
                folder = start.path
                if not start.is_stock:
                    call.start, folder = start, str(call.resume_folder)
                    resuming.write_early_files(self, call, start)
            handler = self.callback_handler
            with call.redirecting_jit_saves(handler.callbacks), call.delaying_on_save(handler):
                return super().train(folder, trial, *args, **kwargs)

    @contextlib.contextmanager
    def _open_shardkeep(self, trial: Any) -> Iterator[TrainCall]:
        run = RunCheckpoints(self.args, self._get_output_dir(trial), self.__checkpointer_options)
        with run, tempfile.TemporaryDirectory(prefix="shardkeep-") as folder:
            call = TrainCall(run, Path(folder), FolderDrafter(hub_files=self.__hub_files))
            outer, self._shardkeep = self._shardkeep, call
            try:
                yield self._shardkeep
            finally:
                self._shardkeep = outer

    @property
    def __call(self) -> TrainCall:
        assert self._shardkeep is not None
        return self._shardkeep

    @property
    def __is_saving(self) -> bool:
        return bool(self._shardkeep and self._shardkeep.is_saving)

    def _get_output_dir(self, trial: Any) -> str:
        override = self._shardkeep and self._shardkeep.output_dir_override
        return override or super()._get_output_dir(trial)

    # Saving.

    def _save_to_shardkeep(self, write_files: Callable[[], None]) -> None:
        """`subclasses.wrap` makes `_save_checkpoint` call this, with the original as argument."""
        saving.save(self, self.__call, write_files)
        pushes = self.args.push_to_hub and self.args.hub_strategy != "end"
        if pushes and (folder := self.__call.run.last_folder()):
            self._push_from_checkpoint(folder)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """As `Trainer.save_model`: a folder that `from_pretrained` opens."""
        if not (_internal_call and self.__is_saving):
            super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self.__is_saving:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self.__is_saving:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self.__is_saving:
            super()._save_rng_state(output_dir)

    # The Hub.

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self.__is_saving:
            with uploads.without_checkpoints():
                super()._push_from_checkpoint(checkpoint_folder)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.push_to_hub`, which uploads no checkpoints."""
        with uploads.without_checkpoints():
            return super().push_to_hub(*args, **kwargs)

    # Resuming.

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if self._shardkeep:
            self._shardkeep.loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        is_ours = self._shardkeep and self._shardkeep.start
        if not is_ours and not self.__load_converted_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def __load_converted_weights(self, folder: str) -> bool:
        """Load a stock folder's weights if the Trainer cannot, and return whether that was done.

        The Trainer fails on a model that transformers has sharded. It skips weights that are
        stored under other names than the model's, and only logs that.
        """
        model = saved_state.unwrapped_model(self)
        is_plain = isinstance(model, transformers.PreTrainedModel) and not self.is_fsdp_enabled
        if not is_plain or has_adapters(model):
            return False
        names = stock_folders.weight_names(Path(folder))
        if self.is_distributed_loading_by_transformers or names - model.state_dict().keys():
            name = model.name_or_path
            load_pretrained(folder, model)
            model.name_or_path = model.config.name_or_path = name
            return True
        return False

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """From a stock folder, the Trainer would give sharded parameters unsharded state."""
        optimizer = Path(checkpoint or "", OPTIMIZER_NAME)
        if checkpoint and self.is_distributed_loading_by_transformers and optimizer.is_file():
            shardkeep.restore(optimizer, self.optimizer)
            self.lr_scheduler.load_state_dict(shardkeep.load(Path(checkpoint, SCHEDULER_NAME)))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> Any:
        """Create the optimizer early, so that a single restore gives both it and the step.

        Two restores could choose different checkpoints, if the newest one is damaged.
        """
        call, best = self.__call, None
        if call.start:
            call.prepared = self._prepare_for_training(max_steps, call.loader, None)
            best = resuming.resume(self, call, call.start)
            call.is_restored = True
            wrapped = [self.model_wrapped] if self.is_fsdp_enabled else []
            # This does nothing in the mixin, but a subclass may load files of its own.
            self._load_from_checkpoint(str(call.resume_folder), *wrapped)
        position = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        if call.start:
            self.state.best_model_checkpoint = best
        return position

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        prepared, self.__call.prepared = self.__call.prepared, None
        if prepared is None:
            prepared = super()._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
            runs.note_finite_start(self.__call.run.checkpointer, {"model": self.model})
        else:
            # The folder lacks the files that the Trainer loads here, but may have a subclass's.
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
            self._load_scaler(resume_from_checkpoint)
        if self.args.save_strategy != "no":
            others = {} if self.args.save_only_model else {"optimizer": self.optimizer}
            runs.warm_up(self.__call.run.checkpointer, saved_state.weights(self, ()) | others)
        return prepared

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self._shardkeep and self._shardkeep.rng_state:
            shardkeep.RNG().load_state_dict(self._shardkeep.rng_state)
        elif checkpoint:
            resuming.reseed_at_another_size(self, checkpoint)

    # The end of training.

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        call, state = self.__call, self.state
        recorded_best = state.best_model_checkpoint
        state.best_model_checkpoint = call.run.best(recorded_best, state.best_global_step)
        if state.best_global_step in call.run.diverged_steps:
            best = state.best_model_checkpoint
            record = call.run.step_and_score(best) if best else (None, None)
            state.best_global_step, state.best_metric = record
        if call.run.lost_best and not state.best_model_checkpoint:
            message = "Every save of a best model failed, so there is no best checkpoint."
            warn(message, speaks=self.is_world_process_zero())
        # The Trainer prunes `output_dir` here. It would delete stock folders in favour of a best
        # checkpoint that it cannot see, so it is shown an empty folder.
        with call.temporary_output_dir(is_saving=False):
            output = super()._finalize_training(trial, num_train_samples, start_time)
        if not call.was_preempted:
            call.run.drop_all_but_best()
        return output

    def _load_best_model(self) -> None:
        path = self.state.best_model_checkpoint
        if finding.is_stock(path):
            if not self.__load_converted_weights(path):
                super()._load_best_model()
            return
        with contextlib.nullcontext() if self._shardkeep else self._open_shardkeep(None):
            run = self.__call.run
            run.checkpointer.wait()
            start = run.finder.find(path, continues=False)
            weights = saved_state.weights(self, start.frozen if start else ())
            best = run.restore(start.path if start else path, weights, {}, continues=False)
        if best.step != self.state.best_global_step:
            warn(
                f"The model was best at step {self.state.best_global_step}, of which there is no "
                f"checkpoint. That of step {best.step} was loaded instead.",
                speaks=self.is_world_process_zero(),
            )


class ShardkeepTrainer(ShardkeepTrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with checkpoints that are whole or absent, saved in the background.

    It takes the Trainer's arguments, and those of `ShardkeepTrainerMixin`.
    """
