"""Benchmarks. Each module here that has `run(bench: Bench) -> None` is an area, and adds rows to the table."""
