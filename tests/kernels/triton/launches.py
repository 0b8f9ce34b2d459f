"""Watches what a worker launches, under Triton's interpreter."""

import contextlib
from unittest import mock

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from ninelives.gpu.worker import setup
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.warm_up import warm_up
from ninelives.kernels.buffers import row_table
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.messages.steps import Sampling
from ninelives.selfcheck.batches import graph_shape
from ninelives.selfcheck.shapes import distinct_calls
from ninelives.specs.device import DeviceSpec
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import Host, Request, random_tokens, worker_spec
from tests.kernels.triton.interpreted import CPU, chip_of, true_floats
from tests.support.tiny_vision import draw_pixels, make_prompt


class TorchLaunches(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not function.is_view and "empty" not in name and name != "_unsafe_view":
            self.names.append(name)
        return function(*args, **(kwargs or {}))


def launches_of_a_decode(folder, rows, capability, is_deterministic, takes_last):
    """Return the launches of a padded pass. With `takes_last`, each product has its last own tiling."""
    device = DeviceSpec(max_rows=rows, max_leases=rows, is_deterministic=is_deterministic)
    spec, names = worker_spec(folder, "triton", dtype="float16", device=device), []
    kernels = TritonKernels("float16", CPU, device, chip=chip_of(capability))
    if takes_last:
        loaded = (getattr(kernels, call.method)(call.weights, *call.others) for call in distinct_calls(spec))
        kernels.choose(
            [one for each in loaded for one in each.candidates() if one.kernel.startswith("triton")]
        )
    runner = Runner(spec, setup.assemble(spec, kernels, lambda *progress: None, 1 << 40))
    runner.stepper.plan(batch := runner.loaded.buffers.fill(graph_shape(rows, 0), row_table([])))
    with mock.patch.object(InterpretedFunction, "run", lambda self, **_: names.append(self.__name__)):
        runner.stepper.forward(batch)  # a first pass sends constants
        names.clear()
        with TorchLaunches(names):
            runner.stepper.forward(batch)
    return names


@contextlib.contextmanager
def noting_variants(variants):
    """Note what Triton compiles a kernel for: constants, types, alignments, and special integers."""
    run = InterpretedFunction.run

    def special(function, name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if name.isupper() or name in ("num_warps", "num_stages") or value is None:
            return value
        is_free = isinstance(value, float) or name in function.kwargs["do_not_specialize"]
        return type(value) if is_free else (value == 1, value % 16 == 0)

    def noting(function, *, grid, warmup, **options):
        variants.add(
            (function.__name__, *((name, special(function, name, options[name])) for name in sorted(options)))
        )
        run(function, grid=grid, warmup=warmup, **options)

    with mock.patch.object(InterpretedFunction, "run", noting):
        yield


def variants_after_start(folder, method, is_warmed, has_pictures=False):
    """Return the kernels that a mixed load would still have to compile."""
    drafts, started, served = 2 * bool(method), set(), set()
    sizes = {"max_step_tokens": 72, "max_length": 80, "dtype": "float16"}
    speculation = method and Speculation(method=method, drafts=drafts, longest_match=3)
    device = DeviceSpec(max_rows=3, max_leases=4)
    kernels = TritonKernels("float16", CPU, device, chip=chip_of(89))
    with true_floats(), mock.patch.object(setup, "open_chosen", return_value=kernels):
        with noting_variants(started):
            host = Host(folder, "triton", device=device, speculation=speculation, **sizes)
            if has_pictures:  # the resolver would set this, and the interpreter is slow
                model = host.spec.model
                model = replace(model, vision=replace(model.vision, max_span_tokens=4))
                host.runner.spec = replace(host.spec, model=model)
            if is_warmed:
                warm_up(host.runner)
        with noting_variants(served):
            first, second, third = (
                Request(random_tokens(length), Sampling(top_p=0.5, prompt_logprobs=scores))
                for length, scores in ((19, 1), (67, None), (5, None))
            )
            host.step([first])
            host.step([first], drafts=drafts)
            host.step([first, second])
            host.step([second, third])
            host.step([first, second, third], drafts=drafts)
            host.step([first, third])
            if has_pictures:
                tokens, spans, pixels = make_prompt(folder, random_tokens(7), draw_pixels(0, 12, 36), [11])
                pictured = Request(tokens, Sampling(), spans=spans, pixels=pixels)
                host.step([first, pictured], chunk=9)
                host.generate([pictured], 2)
    return sorted(served - started, key=str)
