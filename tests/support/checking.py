"""Runs the self-check of the CPU kernels in this process, which spares each start an import of torch."""

import asyncio
from unittest import mock

from ninelives.models.registry import TRANSFORMERS
from ninelives.selfcheck import driver, process, tasks


def checking_here():
    """The checks are the same, but one that fails raises, and no other backend takes over."""
    return mock.patch.object(driver, "run_tasks", _run_tasks)


async def _run_tasks(order, *rest):
    is_borrowed = order.spec.model.family == TRANSFORMERS  # it must not be imported beside the tokenizer
    if order.spec.kernels != "cpu" or is_borrowed or tasks.OUTLIVING in order.tasks:
        return await process.run_tasks(order, *rest)
    return await asyncio.to_thread(_answer, order)


def _answer(order):
    import torch

    from ninelives.selfcheck.runner import TaskRunner

    threads = torch.get_num_threads()
    try:
        return list(map(TaskRunner(order.spec, order.gpus).answer, order.tasks))
    finally:
        torch.set_num_threads(threads)
