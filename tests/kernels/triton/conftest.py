import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest


def patch_once_a_launch():
    """The interpreter patches Triton's modules at each call of a helper, which takes most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(self, *arguments, **options):
        patched.clear()
        launch(self, *arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


@contextmanager
def child(interpret):
    """Triton reads TRITON_INTERPRET as it defines a kernel, so each setting needs a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", interpret)
            patch.setenv("OMP_NUM_THREADS", "1")
            pool.submit(patch_once_a_launch).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(scope="package")
def interpret():
    with child("1") as call:
        yield call


@pytest.fixture(scope="package")
def natively():
    with child("0") as call:
        yield call
