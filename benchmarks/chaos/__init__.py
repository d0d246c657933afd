"""Real jobs under real faults: `python -m benchmarks.chaos`."""
