"""The speed table: `python -m benchmarks.table`."""
