"""Ray Data's shards. `launch/_core/ray_data.py` tracks their position."""

from __future__ import annotations

from typing import Any

from shardkeep.common import versions
from shardkeep.state import handlers
from shardkeep.state.problems import Refusal


def _track(shard: Any) -> None:
    versions.require("ray-data", "ray")
    # Any class of Ray's loads this module, and only Ray Data needs pyarrow.
    from shardkeep.launch._core.ray_data import Position

    if not isinstance(shard._checkpointer, Position | None):
        shard._enable_checkpointing(Position(shard))


def _position_of(shard: Any) -> Any:
    _track(shard)
    if shard._checkpointer is None:
        raise Refusal(
            "a Ray Data shard whose rows have no IDs",
            "Give the trainer `dataset_config=DataConfig(dataset_checkpoint_configs={name: "
            "DatasetCheckpointConfig(id_column=...)})`, and let it split that dataset.",
        )
    return shard._checkpointer


def _reshard(shard: Any, saved: list[Any], rank: int, world_size: int) -> Any:
    """Ray skips the rows of all ranks together, so it does not matter which rank holds an ID."""
    return saved[0] | {"rows": [file for it in saved[rank::world_size] for file in it["rows"]]}


handlers.register(
    "ray",
    "DataIterator",
    handlers.Handler(
        state_dict=lambda shard: _position_of(shard).state_dict(),
        template=lambda shard: _position_of(shard).template(),
        load_state_dict=lambda shard, state: _position_of(shard).load_state_dict(state),
        before_restore=_track,
        settings=("id_column",),
        is_per_rank=True,
        reshard=_reshard,
    ),
)
