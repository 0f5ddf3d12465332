"""The benchmark of rounding against faults, which bench/rounding.py runs."""
