"""`make gpu-check`: tries the CUDA path on this machine's card, and times it. See docs/gpu.md."""
