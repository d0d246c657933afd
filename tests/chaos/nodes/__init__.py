"""The chaos trial of the fast tier, on three nodes: `python -m tests.chaos.nodes`."""
