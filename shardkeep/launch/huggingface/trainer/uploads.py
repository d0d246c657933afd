"""Who reads a `checkpoint-N` folder as it is saved: callbacks, and the uploads to the Hub."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import transformers

_NOT_FOR_THE_HUB = ["*step-????????*-*-*/*", "*writers/[0-9]*-*", "*writers/history/*"]
_UPLOADS_ONLY_IF = {
    "WandbCallback.on_save": lambda callback: callback._log_model == "checkpoint",
    "MLflowCallback.on_save": lambda callback: getattr(callback, "_log_artifacts", False),
    "TrackioCallback.on_save": lambda callback: False,
    "SwanLabCallback.on_save": lambda callback: False,
}
"""transformers' trackers override `on_save`, and these read nothing there by default."""


def may_read_folder(callback: Any) -> bool:
    method = getattr(callback.on_save, "__func__", callback.on_save)
    if method is transformers.TrainerCallback.on_save:
        return False
    is_theirs = getattr(method, "__module__", "").startswith("transformers.")
    condition = _UPLOADS_ONLY_IF.get(method.__qualname__) if is_theirs else None
    return condition is None or bool(condition(callback))


@contextlib.contextmanager
def without_checkpoints() -> Iterator[None]:
    """Patch the Trainer's Hub client, so that its uploads ignore Shardkeep's files.

    The Trainer uploads all of `output_dir` except `checkpoint-*`, and takes no other patterns.
    Its upload of one `checkpoint-N` has no patterns, and must be whole.
    """
    module: Any = transformers.trainer
    stock = module.hf_api

    def hf_api() -> Any:
        api = copy.copy(real := stock())

        def upload_folder(*, ignore_patterns: Any = (), **options: Any) -> Any:
            patterns = [*ignore_patterns, *_NOT_FOR_THE_HUB] if ignore_patterns else None
            return real.upload_folder(ignore_patterns=patterns, **options)

        api.upload_folder = upload_folder
        return api

    module.hf_api = hf_api
    try:
        yield
    finally:
        module.hf_api = stock
