"""What the ranks agree on: the channel, the plan, the commit and retention."""
