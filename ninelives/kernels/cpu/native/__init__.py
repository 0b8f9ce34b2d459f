"""The kernels' source, in Numba. Only the compiling process imports it; workers load its machine code.

A kernel is a function of (arguments, task, scratch). Its tasks write disjoint memory, and no sum's order
depends on the task, the tile or the thread that computes it.
"""
