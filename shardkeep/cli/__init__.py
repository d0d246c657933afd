"""The `shardkeep` command."""

from shardkeep.cli.commands import app, main

__all__ = ["app", "main"]
