"""Compares a live state with a saved one, and plans what a restore reads and changes.

`match` is the entry point. `walk` visits the two trees, and hands each kind of node to `tensors`,
`modules`, `optimizers`, `schedulers` or `subclasses`. Those add reads to `targets`, calls to
`changes`, and differences to `mismatches`. `shard_guard` watches the user's loading code.
"""
