import numpy as np
import pytest

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.reference import ReferenceKernels


@pytest.fixture
def backends():
    cpu = CpuKernels(threads=3)
    poison = [
        cpu.upload(np.full((1 << order, 16), np.nan, np.float32)) for order in range(14) for _ in range(4)
    ]
    cpu.download(poison[0])
    return cpu, ReferenceKernels()
