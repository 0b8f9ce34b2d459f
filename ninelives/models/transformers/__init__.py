"""Any other plain decoder, run by transformers' own model code over this engine's kernels.

The host imports only `spec`, `structure` and `layout`. The rest need torch: `probe` runs in a child of the
host and finds the model's structure, and `forward` runs in the worker.
"""
