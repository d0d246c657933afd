"""`python -m shardkeep`."""

from shardkeep.cli import main

main()
