"""Micro-benchmarks of the host. Run `python -m benchmarks.host` in the repository's root."""
