"""For Hugging Face: transformers' Trainer, and pretrained models in and out."""

# ruff: noqa: E402
from shardkeep.common import versions

versions.require("huggingface", "transformers")

from shardkeep.launch.huggingface.exporting import export_pretrained
from shardkeep.launch.huggingface.loading import load_pretrained
from shardkeep.launch.huggingface.trainer.mixin import ShardkeepTrainer, ShardkeepTrainerMixin
from shardkeep.launch.huggingface.trainer.stock_export import export_stock_checkpoint

__all__ = [
    "ShardkeepTrainer",
    "ShardkeepTrainerMixin",
    "export_pretrained",
    "export_stock_checkpoint",
    "load_pretrained",
]
