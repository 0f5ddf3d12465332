"""Generated training programs, and the truth about each pair of them. docs/reference/benchmarks.md has the method."""
