"""What `ShardkeepTrainerMixin` remembers between the methods that one `train()` calls."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from shardkeep.launch.huggingface.trainer import uploads
from shardkeep.launch.huggingface.trainer.finding import ResumePoint
from shardkeep.launch.huggingface.trainer.folder_draft import FolderDrafter
from shardkeep.launch.huggingface.trainer.run import RunCheckpoints


@dataclasses.dataclass
class TrainCall:
    """The state of one call of `train`, or of one save outside such a call."""

    run: RunCheckpoints
    resume_folder: Path
    """A temporary folder that the Trainer is given as `resume_from_checkpoint`."""
    drafter: FolderDrafter
    start: ResumePoint | None = None
    """Set only when the run resumes from a checkpoint of Shardkeep's."""
    loader: Any = None
    prepared: Any = None
    """The result of `_prepare_for_training`, which a resume calls earlier than the Trainer."""
    rng_state: dict[str, Any] | None = None
    """The restored generators. The Trainer sets them only after it has skipped its batches."""
    output_dir_override: str | None = None
    frozen: list[str] | None = None
    """The names of the frozen weights that are saved beside adapters. The first save sets them."""
    early_files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """The files that were read before the restore, for a subclass that needs them that early."""
    is_restored: bool = False
    is_saving: bool = False
    was_preempted: bool = False
    """Whether `enable_jit_checkpoint` has begun its save, after which training stops."""

    @contextlib.contextmanager
    def temporary_output_dir(self, *, is_saving: bool) -> Iterator[Path]:
        """Make the Trainer's `_get_output_dir` return an empty, temporary folder."""
        with tempfile.TemporaryDirectory(prefix="shardkeep-") as folder:
            self.output_dir_override, self.is_saving = folder, is_saving
            try:
                yield Path(folder)
            finally:
                self.output_dir_override, self.is_saving = None, False

    @contextlib.contextmanager
    def redirecting_jit_saves(self, callbacks: Iterable[Any]) -> Iterator[None]:
        """Keep `enable_jit_checkpoint` from making a folder `checkpoint-N` in `output_dir`.

        That would be there before the checkpoint is, and follow the umask.
        """
        with contextlib.ExitStack() as stack:
            for manager in filter(None, (getattr(it, "jit_manager", None) for it in callbacks)):
                save = functools.partial(self._save_elsewhere, manager.execute_jit_checkpoint)
                manager.execute_jit_checkpoint = save
                stack.callback(delattr, manager, "execute_jit_checkpoint")
            yield

    def _save_elsewhere(self, save: Callable[[], None]) -> None:
        self.was_preempted = True
        with self.temporary_output_dir(is_saving=False):
            save()

    @contextlib.contextmanager
    def delaying_on_save(self, handler: Any) -> Iterator[None]:
        """Have the Trainer's callback handler call `on_save` only once the folder is there."""
        handler.on_save = functools.partial(self._on_save, handler)
        try:
            yield
        finally:
            del handler.on_save

    def _on_save(self, handler: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        """A save that has diverged, or has failed under `max_failures`, has no folder."""
        is_wanted = any(map(uploads.may_read_folder, handler.callbacks))
        if is_wanted and self.run.last_folder() is None:
            control.should_save = False
            return control
        return type(handler).on_save(handler, args, state, control, **kwargs)
