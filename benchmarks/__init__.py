"""Benchmarks: one table of cases, read by asv, pytest-benchmark and `python -m benchmarks.compare`."""
