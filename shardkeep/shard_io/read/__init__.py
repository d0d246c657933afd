"""Reads boxes of tensors from shard files, and verifies every block."""
