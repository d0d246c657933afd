"""The fast tier: saves that commit on the nodes, with a copy on a peer, before the root."""
