"""Adds candidates that ought to lose, in every self-check process that a test starts."""

import ctypes
import importlib
import time

from ninelives.kernels.triton import backend
from ninelives.kernels.triton.libraries import CUBLAS


def missing(*arguments):
    importlib.import_module("a_library_that_is_not_installed")


def wrong(*arguments):
    return 1.05 * CUBLAS.multiply(*arguments)


def slow(*arguments):
    time.sleep(0.3)
    return CUBLAS.multiply(*arguments)


def crashing(*arguments):
    ctypes.string_at(0)


def take_root():
    planted = (CUBLAS._replace(name=one.__name__, multiply=one) for one in (missing, wrong, slow, crashing))
    backend.PRODUCTS = (*backend.PRODUCTS, *planted)
