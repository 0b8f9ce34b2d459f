import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.interpreter import speed_up


@contextmanager
def child(interpret):
    """Triton reads TRITON_INTERPRET as it defines a kernel, so each setting needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", interpret)
            patch.setenv("OMP_NUM_THREADS", "1")
            pool.submit(speed_up if interpret == "1" else int).result()  # the process starts here
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="package")
def interpret():
    with child("1") as call:
        yield call


@pytest.fixture(scope="package")
def natively():
    with child("0") as call:
        yield call
