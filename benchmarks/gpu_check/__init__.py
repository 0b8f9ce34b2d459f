"""`make gpu-check`: tries the CUDA path on this machine's GPU, and times it. See docs/gpu-check.md."""
