"""Micro-benchmarks of the host. Run `python -m bench.host` in the repository's root."""
