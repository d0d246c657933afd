"""`export_pretrained`: a checkpoint as the folder that `save_pretrained` would write."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from torch import nn
from transformers.core_model_loading import build_glob_alternation

from shardkeep.common.schema import Source
from shardkeep.errors import UnsupportedStateError, UsageError, warn
from shardkeep.launch._core import collective as collectives
from shardkeep.launch._core import model_folder, weights
from shardkeep.launch._core.model_folder import FolderContents
from shardkeep.launch.huggingface import folder_contents, merging, stored_configs
from shardkeep.launch.huggingface.meta_models import has_adapters, meta_model_of
from shardkeep.offline import export_ranks, exporting
from shardkeep.offline.exporting import ExportRequest


def export_pretrained(
    source: exporting.Origin,
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    step: int | str | None = None,
    only: str | None = "model",
    dtype: weights.Dtype = None,
    merge: bool = False,
    collective: bool = False,
    overwrite: bool = False,
) -> None:
    """Stream a checkpoint into the folder that its model's `save_pretrained` would write.

    Args:
        source: Anything that `shardkeep.export` takes.
        folder: A directory or an fsspec URL. An earlier export in it is replaced.
        model: Needed only if the checkpoint stores no config, or if its class is not one of
            transformers' own. Its weights are never used, so it may be on `meta`, wrapped or
            sharded.
        step: As for `shardkeep.export`.
        only: The entry that holds the model's state dict, or None if the source is that dict.
        dtype: As for `shardkeep.export`. One dtype spares what transformers keeps in float32.
        merge: Add the active LoRA adapters into the base weights, and write a whole model. By
            default, a model with adapters gives only those.
        collective: All ranks of the default process group make this call, and share the files.
        overwrite: Replace even a read-only file, a model that Shardkeep did not write, or the
            source itself.

    Raises:
        StateMismatchError: `model` contradicts the stored config; the checkpoint lacks a weight,
            or has it in another shape; or the base model is not the one that was trained on.
        UnsupportedStateError: The model is quantized and has no adapter, or it is needed.
        UsageError: The folder needs `overwrite`. Nothing was written.
        CheckpointError: Any that `shardkeep.export` raises.
    """
    with export_ranks.join(collective) as ranks:
        with ranks.all_or_none("export_pretrained"):
            request = model_folder.request_for(ranks, folder, only, dtype, overwrite=overwrite)
            origin = exporting.locate_origin(source, step, request)
        exporting.with_origin(
            ranks, origin, step, functools.partial(_export, request, model, merge)
        )


def export_as_stored(request: ExportRequest, source: Source) -> None:
    """For `shardkeep.export`, which must write every saved tensor, and so takes no warning."""
    _export(request, None, False, source, must_be_whole=True)


def _export(
    request: ExportRequest,
    model: nn.Module | None,
    merge: bool,
    source: Source,
    *,
    must_be_whole: bool = False,
) -> None:
    with weights.ordinary_tensors(), contextlib.ExitStack() as stack:
        with request.ranks.all_or_none("plan"), collectives.in_progress(request.ranks.deadline):
            contents = _plan(request, source, model, stack, merge=merge)
            for warning in contents.warnings:
                if must_be_whole:
                    raise UnsupportedStateError(f"With `export_pretrained`: {warning}")
                warn(warning, speaks=request.ranks.rank == 0)
        model_folder.write(request, source, contents)


def _plan(
    request: ExportRequest,
    source: Source,
    model: nn.Module | None,
    stack: contextlib.ExitStack,
    *,
    merge: bool,
) -> FolderContents:
    """Work out the folder's files. No weight is read yet. The stack keeps other sources open."""
    saved = weights.lazy_state_dict(source, request.selection)
    meta_model, base = meta_model_of(stored_configs.build(saved) if model is None else model)
    stored_configs.apply(saved, meta_model.model, base, merge=merge, is_given=model is not None)
    if merge:
        if not has_adapters(meta_model.model):
            raise UsageError(f"The model of {saved.where} has no adapter. Leave out `merge=True`.")
        saved = merging.merge(meta_model, base, saved, request, stack)
        meta_model, base = meta_model_of(base)
    return folder_contents.of(meta_model, base, saved.cast_to(_sparing(request.dtype, base)))


def _sparing(dtype: weights.Dtype, base: Any) -> weights.Dtype:
    """Exempt from the cast those modules that `from_pretrained` always keeps in float32."""
    if dtype is None or callable(dtype):
        return dtype
    asked = weights.floating(dtype)
    if not (plan := base._get_dtype_plan(asked)):
        return asked
    in_float32 = build_glob_alternation(list(plan))[0]
    return lambda path: None if in_float32.search(path) else asked
