"""The `reference` backend: plain torch in fp32, written to be checked by eye."""

from ninelives.kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
