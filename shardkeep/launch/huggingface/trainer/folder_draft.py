"""What goes into a `checkpoint-N` folder: all that stock Trainer puts there for inference."""

from __future__ import annotations

import dataclasses
import io
import os
import zipfile
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from shardkeep.common import torch_private
from shardkeep.common.schema import Source
from shardkeep.launch._core import checkpoint_folders, runs, weights
from shardkeep.launch._core.model_folder import MODEL, FolderContents
from shardkeep.launch._core.weights import MetaModel
from shardkeep.launch.huggingface import folder_contents
from shardkeep.launch.huggingface.meta_models import (
    base_of,
    has_adapters,
    is_quantized,
    meta_model_of,
)
from shardkeep.launch.huggingface.trainer import saved_state, subclasses
from shardkeep.launch.huggingface.trainer.finding import METADATA

_REFUSAL = b"\x80\x02cshardkeep\nResume_this_folder_with_ShardkeepTrainer_and_not_with_Trainer\n."
"""Stock Trainer goes on with a new optimizer if it finds no file for one. So it finds a pickle that
names something which does not exist, and `torch.load` raises with that name."""


@dataclasses.dataclass(frozen=True)
class FolderDraft:
    """What the pause has gathered for one folder. It refers to nothing that training changes."""

    path: Path
    """Where the folder is filled."""
    small: dict[str, bytes]
    """Only rank 0's are written."""
    model: tuple[MetaModel, Any] | None
    """None if the model is not transformers' or PEFT's, or has been written already."""
    needs_weights: bool

    def contents(self, source: Source, *, is_rank_0: bool) -> FolderContents:
        """All the files, as lazy tensors and bytes. It runs behind training."""
        saved = weights.lazy_state_dict(source, weights.Selection("model"))
        contents = FolderContents(saved, {}, {})
        if self.model and (is_rank_0 or not has_adapters(self.model[0].model)):
            contents = folder_contents.of(*self.model, saved)
        elif self.needs_weights and not self.model:
            saved.require_dense(saved.not_dense)
            contents = FolderContents(saved, {MODEL: saved.tensors}, {})
        small = dict(contents.small)
        if is_rank_0:
            small |= self.small | runs.read_entry(source, "files")
            saved_state.require_inside(small)
            arguments = self.small[TRAINING_ARGS_NAME]
            small[TRAINING_ARGS_NAME] = checkpoint_folders.stamped(
                arguments, source.checkpoint.path
            )
            if "optimizer" in source.checkpoint.metadata[METADATA]["entries"]:
                small = dict.fromkeys((OPTIMIZER_NAME, SCHEDULER_NAME), _placeholder()) | small
        return FolderContents(saved, contents.weights if self.needs_weights else {}, small)


class FolderDrafter:
    """Makes the drafts of one `train()`, in the pause."""

    def __init__(self, *, hub_files: bool) -> None:
        self._hub_files = hub_files
        self._processor: tuple[Any, dict[str, bytes]] = (None, {})
        """What the tokenizer was like when it was last written, and its files."""

    def draft(self, trainer: Any, path: Path) -> FolderDraft:
        """Collective. If the model cannot be streamed, the Trainer writes it to `path` now."""
        model = saved_state.unwrapped_model(trainer)
        streams = can_stream(trainer)
        if not streams and self._hub_files:
            if trainer.is_world_process_zero():
                runs.make_folders(os.path.abspath(path))
            trainer.save_model(str(path), _internal_call=True)
            return FolderDraft(path, _arguments_file(trainer), None, needs_weights=False)
        is_pretrained = streams and isinstance(base_of(model), PreTrainedModel)
        return FolderDraft(
            path,
            self._small_files(trainer) if trainer.is_world_process_zero() else {},
            meta_model_of(model) if is_pretrained else None,
            needs_weights=self._hub_files,
        )

    def _small_files(self, trainer: Any) -> dict[str, bytes]:
        """A large tokenizer takes longer to write than the state takes to copy, so that is cached.

        It cannot be written behind training, where the data collator uses it.
        """
        processor = trainer.processing_class
        if processor is None:
            processor = getattr(trainer.data_collator, "tokenizer", None)
        cache_key = repr(processor), repr(getattr(processor, "chat_template", None))
        if processor is not None and cache_key != self._processor[0]:
            self._processor = cache_key, folder_contents.files_written_by(processor.save_pretrained)
        return self._processor[1] | _arguments_file(trainer)


def _placeholder() -> bytes:
    """A torch file that holds `_REFUSAL`."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", _REFUSAL)
        archive.writestr("archive/version", "3\n")
    return file.getvalue()


def _arguments_file(trainer: Any) -> dict[str, bytes]:
    file = io.BytesIO()
    torch.save(trainer.args, file)
    return {TRAINING_ARGS_NAME: file.getvalue()}


def can_stream(trainer: Any) -> bool:
    """Whether the model's files follow from a checkpoint, with no code but the libraries' own."""
    model = saved_state.unwrapped_model(trainer)
    if subclasses.saves_its_own_way(type(trainer)):
        return False
    if not isinstance(base := base_of(model), PreTrainedModel):
        return not has_adapters(model)
    defining = next(it for it in type(model).__mro__ if "save_pretrained" in vars(it))
    is_stock = defining is transformers.PreTrainedModel or defining.__name__ == "PeftModel"
    is_flattened = any(map(torch_private.is_fsdp1, trainer.model.modules()))
    return is_stock and not is_flattened and (has_adapters(model) or not is_quantized(base))
