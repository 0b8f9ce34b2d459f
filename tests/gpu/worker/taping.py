"""A CUDA graph's ways, on the CPU and under Triton's interpreter, and the scenes that are played on it."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from ninelives.errors import StartupError
from ninelives.gpu.worker import setup
from ninelives.gpu.worker.drafts.pace import Pace
from ninelives.gpu.worker.graphs import Graphs
from ninelives.kernels.reference import ReferenceKernels
from ninelives.kernels.triton.projections import Linear
from ninelives.kernels.triton.staging import Stager
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.tasks import checks_for
from ninelives.specs.device import DeviceSpec
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import Host, Request, random_tokens, worker_spec
from tests.kernels.triton.interpreted import open_trial, true_bfloat16
from tests.support.drafting import choose_all


class Tape(TorchDispatchMode):
    """Keeps each launch with the memory and scalars that it named. A replay runs no other Python."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        kept = function(*args, **(kwargs or {}))

        def again():
            for old, new in zip(
                tree_leaves(kept), tree_leaves(function(*args, **(kwargs or {}))), strict=True
            ):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.launches.append(again)
        return kept


def capture(forward):
    forward()
    tape, run = Tape(), InterpretedFunction.run

    def launch(*args, **options):
        tape.launches.append(lambda: run(*args, **options))

    forbidden = RuntimeError("a copy from the host was captured")
    with (
        mock.patch.object(InterpretedFunction, "run", launch),
        mock.patch.object(Stager, "_copy", side_effect=forbidden),
        tape,
    ):
        output = forward()

    def replay():
        with _disable_current_modes():
            for again in tape.launches:
                again()
        return output

    return replay


@contextlib.contextmanager
def taping(capture=capture):
    """Yield the graphs of each worker that is set up."""
    opened = []

    def open_graphs(spec, loaded):
        opened.append(Graphs(spec, loaded.kernels, loaded.model, loaded.pools, capture))
        return opened[-1]

    with mock.patch.object(setup, "open_graphs", open_graphs), mock.patch.object(Pace, "choose", choose_all):
        yield opened


def play(host, drafts):
    """Batches that grow and shrink, a prompt of one token, a snapshot, and a step too long for graphs."""
    requests = [Request(random_tokens(length, length), save_at=[8]) for length in (7, 1, 2)]
    host.step(requests[:1])
    host.step(requests[:2])
    host.step(requests[:2], drafts=drafts)
    host.step(requests[1:])
    host.step(requests[2:], drafts=drafts)
    host.step(requests[:1])
    return [(one.tokens, [one.scores[at].logprob for at in sorted(one.scores)]) for one in requests]


def replay_against_the_reference(folder, method):
    speculation = method and Speculation(method=method, drafts=1)
    sizes = {"speculation": speculation, "page_size": 4, "max_length": 24}
    with taping() as opened:
        device = DeviceSpec(graph_sizes=(4,), max_rows=3, is_named=True)
        ours = play(Host(folder, "triton", device=device, **sizes), int(bool(method)))
        expected = play(Host(folder, "reference", **sizes), int(bool(method)))
    for (tokens, scores), (expected_tokens, expected_scores) in zip(ours, expected, strict=True):
        assert tokens == expected_tokens
        assert scores == pytest.approx(expected_scores, abs=1e-4)
    return opened[0].replayed_steps


def start_with_a_stale_input(folder, name, is_named):
    """One input goes to fresh memory at each step, as it would if its kernel knew nothing of graphs."""
    static = Stager.static

    def fresh(self, wanted, shape, dtype):
        return torch.zeros(shape, dtype=dtype) if wanted == name else static(self, wanted, shape, dtype)

    device = DeviceSpec(graph_sizes=(2,), max_rows=2, is_named=is_named)
    with (
        taping() as opened,
        mock.patch.object(Stager, "static", fresh),
        mock.patch.object(setup, "logging") as logging,
    ):
        try:
            ours = play(Host(folder, "triton", device=device), 0)
        except StartupError as error:
            return str(error)
    assert [tokens for tokens, _ in ours] == [tokens for tokens, _ in play(Host(folder, "reference"), 0)]
    assert opened[0].replayed_steps == 0
    return [call.args[1] for call in logging.getLogger().warning.call_args_list]


def check_in_bfloat16(folder):
    """A false alarm would send a sound kernel's work to the host."""
    spec = worker_spec(folder, "triton", dtype="bfloat16", device=DeviceSpec(graph_sizes=(4,)))
    kernels = open_trial("bfloat16").kernels
    with true_bfloat16():
        for operation in checks_for(spec):
            check(operation, spec, kernels, ReferenceKernels())


def count_passes(folder, does_fail):
    """Ranks wait for each other in every pass, so one whose capture fails must still run them all."""

    def flaky(forward):
        forward()
        if does_fail:
            raise RuntimeError("capture failed")
        return forward

    device = DeviceSpec(graph_sizes=(2,), max_rows=2)
    with (
        taping(flaky),
        mock.patch.object(Linear, "lookup", autospec=True, side_effect=Linear.lookup) as lookups,
    ):
        Host(folder, "triton", device=device)
    return [len(call.args[1]) for call in lookups.call_args_list]
