"""For Hugging Face: transformers' Trainer, and pretrained models in and out."""

# ruff: noqa: E402
from shardkeep.common import versions

versions.require("huggingface", "transformers")

from shardkeep.launch.huggingface.exporting import export_pretrained
from shardkeep.launch.huggingface.loading import load_pretrained
from shardkeep.launch.huggingface.stock_export import export_stock_checkpoint
from shardkeep.launch.huggingface.trainer import ShardkeepTrainer, ShardkeepTrainerMixin

__all__ = [
    "ShardkeepTrainer",
    "ShardkeepTrainerMixin",
    "export_pretrained",
    "export_stock_checkpoint",
    "load_pretrained",
]
