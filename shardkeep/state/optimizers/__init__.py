"""Optimizers and schedulers, stored by the names of their parameters."""
