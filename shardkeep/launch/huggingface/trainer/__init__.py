"""`ShardkeepTrainer`. Start at `mixin.py`."""
