"""The processes, servers and devices that both the tests and the benchmarks run on."""
