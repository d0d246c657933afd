"""Benchmarks. Run them from the root of the checkout; `docs/performance.md` has the method."""
