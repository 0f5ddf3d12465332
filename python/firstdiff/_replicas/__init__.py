"""The live check on replicas, and the cure for their drift. docs/guard.md describes both."""
