"""Converts between the caller's live objects and a manifest's entries. It opens no file.

A save goes through two steps:

- `capture` calls each `state_dict` and builds the live tree (`live`) and the `tensor_table`.
- `snapshot` flattens that tree into manifest entries and the byte ranges to copy.

A restore captures the state too, and then goes through three steps; see `restore.match`:

- `match` compares the live tree with the saved one (`manifest_tree`), and changes nothing.
- `Match.read` fills the live tensors and the fresh ones.
- `Match.apply` calls each `load_state_dict`, once, and updates the plain values.

Support for other libraries' types is registered through `handlers`.
"""
