"""What the tests of the `cpu` kernels against the reference share."""

import numpy as np

DTYPES = ["float32", "bfloat16", "float16"]


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_agree(backends, compute):
    ours, expected = (kernels.download(compute(kernels)) for kernels in backends)
    np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=2e-5, equal_nan=False)
