"""Copies tensors into the staging pool, and writes them as shard files."""
