"""Refuses a model whose weights DeepSpeed keeps in buffers of its own.

Under ZeRO 3 the parameters are empty. Under ZeRO 1 and 2 and DeepSpeed's bfloat16 optimizer they
are copies, which the next step overwrites from the master weights, and so undoes a restore.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from shardkeep.state.problems import Refusal

_ATTRIBUTES = ("ds_id", "param_idx_in_group", "_hp_mapping")
"""What DeepSpeed adds to such a parameter, in those three cases."""


def check_parameters(parameters: Iterable[Any]) -> None:
    if any(hasattr(parameter, name) for parameter in parameters for name in _ATTRIBUTES):
        raise Refusal(
            "a model whose weights DeepSpeed manages",
            "Save it with `engine.save_checkpoint`, whose folders Shardkeep can read, and restore "
            "before DeepSpeed takes the model over.",
        )
