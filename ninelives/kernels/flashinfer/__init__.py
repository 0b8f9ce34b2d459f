"""The `flashinfer` backend: its attention and fused experts, and Triton's kernels for the rest."""
