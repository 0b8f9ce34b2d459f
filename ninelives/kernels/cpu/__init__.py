"""The `cpu` backend: batch-invariant native kernels, run from a queue by a few threads. It needs no torch."""
