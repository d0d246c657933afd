"""Keeps a root's checkpoints out of what the Trainer uploads to the Hub."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import transformers

_NOT_FOR_THE_HUB = ["*step-????????*-*-*/*", "*writers/[0-9]*-*"]


@contextlib.contextmanager
def without_checkpoints() -> Iterator[None]:
    """Patch the Trainer's Hub client, so that its uploads ignore Shardkeep's files.

    The Trainer uploads all of `output_dir` except `checkpoint-*`, and takes no other patterns.
    """
    module: Any = transformers.trainer
    stock = module.hf_api

    def hf_api() -> Any:
        api = copy.copy(real := stock())

        def upload_folder(*, ignore_patterns: Any = (), **options: Any) -> Any:
            patterns = [*ignore_patterns, *_NOT_FOR_THE_HUB]
            return real.upload_folder(ignore_patterns=patterns, **options)

        api.upload_folder = upload_folder
        return api

    module.hf_api = hf_api
    try:
        yield
    finally:
        module.hf_api = stock
