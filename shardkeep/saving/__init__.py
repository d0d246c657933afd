"""One save: agree on a plan, copy the state, and persist it in the background."""
