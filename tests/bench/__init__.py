"""Benchmarks. Each module with `run(bench: Bench) -> None` is an area, which adds rows to the table."""
