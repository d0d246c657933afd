"""Real jobs under real faults: `python -m tests.chaos`."""
