"""One restore: select a checkpoint, compare it with the state, read it and apply it."""
