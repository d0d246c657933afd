"""For Lightning and Fabric: a plugin that streams one file, and strategies that write shards."""

from __future__ import annotations

from typing import Any

from shardkeep.errors import UsageError
from shardkeep.launch.lightning.fabric import FabricReplicated, FabricSharded
from shardkeep.launch.lightning.packages import DDPStrategy, ModelParallelStrategy
from shardkeep.launch.lightning.plugin import Metadata, ShardkeepIO
from shardkeep.launch.lightning.trainer import Replicated, Sharded

__all__ = ["ShardkeepIO", "ShardkeepModelParallelStrategy", "ShardkeepStrategy"]


class ShardkeepStrategy(Replicated, DDPStrategy):
    """DDP in which each `.ckpt` is a directory, and every rank writes a share of it.

    Args:
        metadata, max_failures, check_finite: As for `ShardkeepIO`.
        **options: For `DDPStrategy`.
    """

    _base_name = "DDPStrategy"
    _trainer_mixin, _fabric_mixin = Replicated, FabricReplicated

    def __init__(
        self,
        *,
        metadata: Metadata = None,
        max_failures: int = 0,
        check_finite: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        plugin = ShardkeepIO(metadata, max_failures=max_failures, check_finite=check_finite)
        self._install_plugin(plugin, options)


class ShardkeepModelParallelStrategy(Sharded, ModelParallelStrategy):
    """FSDP2 and tensor parallelism, in which a rank writes and reads only its own part.

    Args:
        metadata, max_failures, check_finite: As for `ShardkeepIO`.
        **options: For `ModelParallelStrategy`. Fabric's needs a `parallelize_fn`.
    """

    _base_name = "ModelParallelStrategy"
    _trainer_mixin, _fabric_mixin = Sharded, FabricSharded

    def __init__(
        self,
        *,
        metadata: Metadata = None,
        max_failures: int = 0,
        check_finite: bool = True,
        **options: Any,
    ) -> None:
        if not options.get("save_distributed_checkpoint", True):
            raise UsageError(
                "This strategy never gathers, so `save_distributed_checkpoint` must stay True. "
                "For a single file, pass a checkpoint to `shardkeep.export`."
            )
        for_trainer = {name: it for name, it in options.items() if name != "parallelize_fn"}
        super().__init__(**for_trainer)
        plugin = ShardkeepIO(metadata, max_failures=max_failures, check_finite=check_finite)
        self._install_plugin(plugin, options)
