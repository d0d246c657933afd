"""How ranks coordinate a save.

Every rank runs `session`, `commit` and `comm`. The other modules run on rank 0, the coordinator.
"""
