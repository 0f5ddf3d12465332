"""The fault-injection benchmark. docs/reference/benchmarks.md has the method."""
