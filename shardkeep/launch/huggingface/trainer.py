"""transformers' Trainer, with its checkpoints in a Checkpointer.

The Trainer's own code for a checkpoint still runs, a subclass's too, but in a scratch folder and
without the tensors. The small files that it leaves there are saved beside the live objects, and
a resume puts them back into such a folder for the Trainer to read.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

import shardkeep
from shardkeep.errors import CorruptCheckpointError, UsageError, some, warn
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface import (
    refusals,
    stock_folders,
    subclasses,
    trainer_run,
    trainer_state,
    uploads,
)
from shardkeep.launch.huggingface.loading import load_pretrained
from shardkeep.launch.huggingface.trainer_run import BEST, METADATA, Run, Start

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


@dataclasses.dataclass
class _Call:
    """One call of `train`, or one save outside of it."""

    run: Run
    scratch: Path
    start: Start | None = None
    """Only if a checkpoint of ours is resumed."""
    loader: Any = None
    prepared: Any = None
    """The wrapped model and its loader, where a resume has made them early."""
    generators: dict[str, Any] | None = None
    """As they were restored. The Trainer wants them only once it has skipped its batches."""
    elsewhere: str | None = None
    """The folder that the Trainer is made to take for its `output_dir`."""
    frozen: list[str] | None = None
    """The frozen weights that this call's saves hold. The first save settles that."""
    early: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """A subclass's files, where it is given them ahead of the restore."""
    is_restored: bool = False
    is_saving: bool = False
    was_preempted: bool = False


class ShardkeepTrainerMixin(_Trainer):
    """Puts any Trainer on Shardkeep: `class Mine(ShardkeepTrainerMixin, SFTTrainer)`.

    Args:
        *args, **kwargs: For the Trainer.
        checkpointer_options: For `Checkpointer`, such as `timeout` or `max_failures`. Its `root`
            is `output_dir` unless it is given here.

    Raises:
        UsageError: The run could not be saved, as under DeepSpeed, or this transformers' Trainer
            has changed the methods that the mixin relies on.
    """

    # Subclasses have private names of their own, so ours are mangled or say "shardkeep".
    _shardkeep: _Call | None = None
    state: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if transformers.Trainer in order[: order.index(ShardkeepTrainerMixin)]:
            refusals.check_class(cls, ShardkeepTrainerMixin)  # Our `__init__` would never run.
        if issubclass(cls, transformers.Trainer):
            subclasses.wrap(cls)

    def __init__(
        self, *args: Any, checkpointer_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        refusals.check_transformers()
        refusals.check_class(type(self), ShardkeepTrainerMixin)
        self.__checkpointer_options = refusals.check_options(checkpointer_options)
        self.__was_loaded_sharded = False
        super().__init__(*args, **kwargs)
        self.is_distributed_loading_by_transformers = self.__was_loaded_sharded
        if self.__was_loaded_sharded:
            refusals.check_ties(self.model, speaks=self.is_world_process_zero())

    def create_accelerator_and_postprocess(self) -> None:
        refusals.check_arguments(self.args, self.__checkpointer_options)
        super().create_accelerator_and_postprocess()
        refusals.check_engine(self.accelerator)

    def _validate_args(self) -> None:
        super()._validate_args()
        # The rest of the Trainer's constructor asks this only to refuse to save such a model.
        self.__was_loaded_sharded = self.is_distributed_loading_by_transformers
        self.is_distributed_loading_by_transformers = False

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As `Trainer.train`. It returns once the last save has committed.

        Args:
            resume_from_checkpoint: True for the newest intact checkpoint; "auto" for that, or a new
                run if there is no checkpoint at all; or the path of one, of ours or of stock
                Trainer's, or of a folder of them.
        """
        refusals.check_arguments(self.args, self.__checkpointer_options)
        with self._open_shardkeep(trial) as call:
            folder = None
            if start := call.run.find(resume_from_checkpoint):
                folder = start.path
                if not start.is_stock:
                    # `auto_find_batch_size` reads this before there is anything to restore into.
                    call.start, folder = start, str(call.scratch)
                    first = transformers.TrainerState(train_batch_size=start.batch_size)
                    first.save_to_json(str(call.scratch / TRAINER_STATE_NAME))
                    if subclasses.may_read_early(type(self)):
                        call.early = call.run.files_of(start)
                        call.early.pop(TRAINER_STATE_NAME, None)
                        trainer_state.write_files(call.scratch, call.early)
            return super().train(folder, trial, *args, **kwargs)

    @contextlib.contextmanager
    def _open_shardkeep(self, trial: Any) -> Iterator[_Call]:
        run = Run(self.args, self._get_output_dir(trial), self.__checkpointer_options)
        with run, tempfile.TemporaryDirectory(prefix="shardkeep-") as scratch:
            outer, self._shardkeep = self._shardkeep, _Call(run, Path(scratch))
            try:
                yield self._shardkeep
            finally:
                self._shardkeep = outer

    @property
    def __call(self) -> _Call:
        assert self._shardkeep is not None
        return self._shardkeep

    @property
    def __is_saving(self) -> bool:
        return bool(self._shardkeep and self._shardkeep.is_saving)

    @contextlib.contextmanager
    def __in_scratch_folder(self, *, is_saving: bool) -> Iterator[Path]:
        call = self.__call
        with tempfile.TemporaryDirectory(prefix="shardkeep-") as folder:
            call.elsewhere, call.is_saving = folder, is_saving
            try:
                yield Path(folder)
            finally:
                call.elsewhere, call.is_saving = None, False

    def _get_output_dir(self, trial: Any) -> str:
        return (self._shardkeep and self._shardkeep.elsewhere) or super()._get_output_dir(trial)

    # Saving.

    def _save_to_shardkeep(self, save_files: Callable[[], None]) -> None:
        call, state, step = self.__call, self.state, self.state.global_step
        call.was_preempted = self.args.enable_jit_checkpoint and not self.control.should_save
        # The Trainer takes the scratch folder for the best checkpoint, and the save in flight
        # may name the real one meanwhile.
        self.state = copy.copy(state)
        try:
            with self.__in_scratch_folder(is_saving=True) as scratch:
                (folder := scratch / f"checkpoint-{step}").mkdir()
                save_files()
                files = trainer_state.read_files(folder)
        finally:
            changed, self.state = vars(self.state), state
        vars(state).update({k: v for k, v in changed.items() if k != "best_model_checkpoint"})
        if (text := files.pop(TRAINER_STATE_NAME, None)) and self.is_world_process_zero():
            saved = json.loads(text)
            if saved["best_model_checkpoint"] == str(folder):
                saved["best_model_checkpoint"] = state.best_model_checkpoint
            files[TRAINER_STATE_NAME] = json.dumps(saved).encode()

        if call.frozen is None:
            stored = runs.agree(
                call.run.checkpointer, "peft", None, lambda _: trainer_state.stored_by_peft(self)
            )
            call.frozen = sorted({*stored, *(call.start.frozen if call.start else ())})
        entries = trainer_state.weights(self, call.frozen)
        if not self.args.save_only_model:
            entries |= trainer_state.progress(self)
        metadata = {
            "entries": list(entries),
            "frozen": call.frozen,
            "batch_size": self._train_batch_size,
            "total_batch_size": self.get_total_train_batch_size(self.args),
        }
        name_best = functools.partial(setattr, state, "best_model_checkpoint")
        on_best = name_best if state.best_global_step == step else None
        if call.run.may_lose_saves and (call.was_preempted or self.control.should_training_stop):
            call.run.checkpointer.wait()  # So that the last save is not skipped.
        call.run.save(step, entries | {"files": files}, self.__metrics(), metadata, on_best)
        if self.args.push_to_hub and self.args.hub_strategy != "end":
            self.__push_model()

    def __metrics(self) -> dict[str, float]:
        state, name = self.state, self.args.metric_for_best_model
        metrics = trainer_state.metrics_of(state)
        metrics.pop(BEST, None)
        if name and state.best_global_step == state.global_step:
            metrics[BEST] = float(state.best_metric)
        elif name and self.__call.run.may_lose_saves:  # This one may have to stand in for the best.
            value = metrics.get(name if name.startswith("eval_") else f"eval_{name}")
            metrics |= {BEST: value} if value is not None and not math.isnan(value) else {}
        return metrics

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

    def __push_model(self) -> None:
        """The Trainer uploads no name that begins with an underscore."""
        beside = self.args.output_dir if self.is_world_process_zero() else None
        with tempfile.TemporaryDirectory(prefix="_model-", dir=beside) as folder:
            self.save_model(folder, _internal_call=True)
            self._push_from_checkpoint(folder)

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
        if not is_ours and not self.__converts(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def __converts(self, folder: str) -> bool:
        """Load a stock folder's weights, if they are sharded here or have other names there.

        The Trainer fails on the first, and passes over the second with a line in its log.
        """
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        is_plain = isinstance(model, transformers.PreTrainedModel) and not self.is_fsdp_enabled
        if not is_plain or trainer_state.has_adapters(model):
            return False
        names = stock_folders.weight_names(Path(folder))
        if self.is_distributed_loading_by_transformers or names - model.state_dict().keys():
            name = model.name_or_path
            load_pretrained(folder, model)
            model.name_or_path = model.config.name_or_path = name
            return True
        return False

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The Trainer would give sharded parameters the whole of a stock folder's state."""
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
        """The optimizer is made first, so that one restore gives both it and the step."""
        call, best = self.__call, None
        if call.start:
            call.prepared = None
            call.prepared = self._prepare_for_training(max_steps, call.loader, None)
            best = self.__resume(call, call.start)
            call.is_restored = True
            wrapped = [self.model_wrapped] if self.is_fsdp_enabled else []
            self._load_from_checkpoint(str(call.scratch), *wrapped)  # A subclass may add to it.
        position = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        if call.start:
            self.state.best_model_checkpoint = best
        return position

    def __resume(self, call: _Call, start: Start) -> str | None:
        """Restore, lay out the files, and return the path of the best checkpoint."""
        files: dict[str, bytes] = {}
        needed = trainer_state.weights(self, start.frozen) | {"files": files}
        progress = trainer_state.progress(self)
        checkpoint = call.run.restore(start.path, needed, progress, step=start.step, continues=True)
        metadata = checkpoint.metadata[METADATA]
        if "rng" in metadata["entries"] and call.run.is_same_size(checkpoint):
            call.generators = shardkeep.RNG().state_dict()
        files = call.run.unite(files, checkpoint)
        if stale := [name for name, data in call.early.items() if files.get(name) != data]:
            raise CorruptCheckpointError(
                f"{type(self).__name__} may have read {some(stale)} from a checkpoint that then "
                f"proved damaged. Resume again, with `resume_from_checkpoint={checkpoint.path!r}`."
            )
        if TRAINER_STATE_NAME not in files:
            raise UsageError(
                f"{checkpoint.path} holds no {TRAINER_STATE_NAME}. The `_save_checkpoint` of the "
                "class that saved it must call that of `super()`."
            )
        saved = json.loads(files[TRAINER_STATE_NAME])
        known, saved["best_model_checkpoint"] = saved["best_model_checkpoint"], None
        trainer_state.write_files(
            call.scratch, files | {TRAINER_STATE_NAME: json.dumps(saved).encode()}
        )
        best = call.run.best(known, saved["best_global_step"], checkpoint)

        warnings = []
        if lacking := [name for name in progress if name not in metadata["entries"]]:
            warnings.append(
                f"{checkpoint.path} was saved without {', '.join(lacking)}, as `save_only_model` "
                "does, so training goes on with fresh ones."
            )
        before, now = metadata["total_batch_size"], self.get_total_train_batch_size(self.args)
        if before != now:
            warnings.append(
                f"A step took {before} samples until {checkpoint.path}, and takes {now} now. The "
                "Trainer finds its place in the data by the step, so it will skip or repeat "
                "samples. Change the batch size or `gradient_accumulation_steps` to match."
            )
        if known and not best:
            warnings.append(f"The best checkpoint so far, {known}, is gone.")
        runs.announce(call.run.checkpointer, warnings)
        return best

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        prepared, self.__call.prepared = self.__call.prepared, None
        if prepared is None:
            return super()._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        # The Trainer finds no file of its own there, but a subclass may.
        self._load_optimizer_and_scheduler(resume_from_checkpoint)
        self._load_scaler(resume_from_checkpoint)
        return prepared

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        if self._shardkeep and self._shardkeep.generators:
            shardkeep.RNG().load_state_dict(self._shardkeep.generators)

    # The end of training.

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        call, state = self.__call, self.state
        known = state.best_model_checkpoint
        state.best_model_checkpoint = call.run.best(known, state.best_global_step)
        if call.run.lost_best and not state.best_model_checkpoint:
            message = "Every save of a best model failed, so there is no best checkpoint."
            warn(message, speaks=self.is_world_process_zero())
        # The Trainer would delete stock folders here, in favour of a checkpoint that it cannot see.
        with self.__in_scratch_folder(is_saving=False):
            output = super()._finalize_training(trial, num_train_samples, start_time)
        if not call.was_preempted:
            call.run.drop_all_but_best()
        return output

    def _load_best_model(self) -> None:
        path = self.state.best_model_checkpoint
        if trainer_run.is_stock(path):
            if not self.__converts(path):
                super()._load_best_model()
            return
        with contextlib.nullcontext() if self._shardkeep else self._open_shardkeep(None):
            run = self.__call.run
            run.checkpointer.wait()
            start = run.find(path)
            weights = trainer_state.weights(self, start.frozen if start else ())
            best = run.restore(path, weights, {}, continues=False)
        if best.step != self.state.best_global_step:
            warn(
                f"The model was best at step {self.state.best_global_step}, of which there is no "
                f"checkpoint. That of step {best.step} was loaded instead.",
                speaks=self.is_world_process_zero(),
            )


class ShardkeepTrainer(ShardkeepTrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with checkpoints that are whole or absent, saved in the background.

    It takes the Trainer's arguments, and the `checkpointer_options` of `ShardkeepTrainerMixin`.
    """
