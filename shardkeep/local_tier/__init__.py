"""The local tier: saves that commit on the nodes, with a copy on a partner, before the root."""
