"""Bytes: storage, the catalog of a root, staging, and the shard and export file formats."""
