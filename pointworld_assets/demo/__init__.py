"""The synthetic release behind the demo, the tests and the benchmarks."""
