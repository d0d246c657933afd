"""What tests and benchmarks share: servers, processes and settings."""
