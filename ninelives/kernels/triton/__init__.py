"""The `triton` backend: Triton kernels and cuBLAS, on torch tensors. `backend.TritonKernels` is its face."""
