"""A CUDA graph's ways, on the CPU and under Triton's interpreter."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from ninelives.kernels.triton.staging import Stager

aten = torch.ops.aten
# On a GPU these read a value back, or copy one from the host.
_FORBIDDEN = (aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default)
_UNINITIALISED = (aten.empty.memory_format, aten.new_empty.default, aten.empty_like.default)


class Tape(TorchDispatchMode):
    """Keeps each launch with the memory and scalars that it named. A replay runs no other Python."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in _FORBIDDEN:
            raise RuntimeError("operation not permitted when stream is capturing")
        kept = function(*args, **(kwargs or {}))

        def spoil():
            """Other graphs share the memory, so nothing in it lasts from one replay to the next."""
            kept.fill_(torch.nan if kept.is_floating_point() else torch.iinfo(kept.dtype).max)

        def again():
            results = function(*args, **(kwargs or {}))
            for old, new in zip(tree_leaves(kept), tree_leaves(results), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.launches.append(spoil if function in _UNINITIALISED else again)
        return kept


def capture(work):
    work()
    tape, run = Tape(), InterpretedFunction.run

    def launch(*args, **options):
        tape.launches.append(lambda: run(*args, **options))

    forbidden = mock.Mock(side_effect=RuntimeError("a copy from or to the host was captured"))
    with (
        mock.patch.object(InterpretedFunction, "run", launch),
        mock.patch.multiple(Stager, write=forbidden, fetch=forbidden),
        tape,
    ):
        output = work()

    def replay():
        with _disable_current_modes():
            for again in tape.launches:
                again()
        return output

    return replay
