"""The directories of `torch.distributed.checkpoint`, which are only read."""
