"""The fault-injection benchmark. docs/accuracy.md has the method."""
