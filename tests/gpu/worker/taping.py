"""Scenes that are played on a `triton` worker, with tapes for its graphs."""

import contextlib
import dataclasses
from functools import partial
from unittest import mock

import pytest
from msgspec.structs import replace

from ninelives.errors import StartupError
from ninelives.gpu.worker import graphs, startup
from ninelives.kernels.reference import ReferenceKernels
from ninelives.kernels.triton.projections import Linear
from ninelives.messages.adapters import AdapterPiece
from ninelives.messages.grammar import Grammar
from ninelives.messages.steps import Plan, Sampling
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.tasks import checks_for
from ninelives.specs.device import DeviceSpec
from ninelives.specs.lora import LoraSpec
from ninelives.specs.speculation import Speculation
from ninelives.weights.checkpoint import find_tensors
from ninelives.weights.peft import read_adapter
from tests.gpu.worker.driving import Host, Request, random_tokens, worker_spec
from tests.kernels.triton.interpreted import open_trial, true_floats
from tests.kernels.triton.tape import capture

# With two tokens to choose from, drafts are right often enough, and not always.
NARROW = Sampling(seed=5, temperature=3, allowed_token_ids=(70, 71), logprobs=2, prompt_logprobs=1)
GREEDY = Sampling(temperature=0, logprobs=0)
PENALISED = Sampling(
    seed=2, top_k=3, frequency_penalty=2, repetition_penalty=1.5, logit_bias=((70, 9), (71, 9)), logprobs=3
)
NUCLEUS = Sampling(seed=3, top_p=0.5, min_p=0.01, stop_token_ids=tuple(range(9, 200)), min_tokens=9)
# Neither token may follow itself, so the masks depend on the drafts.
ALTERNATING = replace(NARROW, seed=4, grammar=Grammar(bad_words=((70, 70), (71, 71))))


@contextlib.contextmanager
def taping(capture=capture):
    """Give each worker that starts meanwhile graphs that are captured so."""

    def open_graphs(runner):
        runner.stepper.replays = graphs.Graphs(runner, capture)
        return runner.stepper.replays

    with mock.patch.object(graphs, "open_graphs", open_graphs):
        yield


class Scene:
    """Notes what each step gives, and which parts of it ran in Python."""

    def __init__(self, host, drafts):
        self.host, self.drafts = host, drafts
        self.results, self.in_python = [], []

    def step(self, *requests):
        loaded = self.host.runner.loaded
        is_decoding = all(one.output and one.lease is not None for one in requests)
        with (
            mock.patch.object(loaded.model, "forward", wraps=loaded.model.forward) as forward,
            mock.patch.object(loaded.kernels, "sample", wraps=loaded.kernels.sample) as sample,
        ):
            self.results += self.host.step(requests, drafts=self.drafts * is_decoding)
        self.in_python.append("forward " * forward.called + "sample" * sample.called)

    def close(self, request):
        self.host.runner.execute(Plan(0, 0, [request.lease], [], []))

    def reopen(self, request, sampling):
        """The log goes on at the same seat with other settings, from its pages and its last snapshot."""
        self.close(request)
        state = {"computed": request.computed, "pages": request.pages}
        return Request(
            request.tokens,
            sampling,
            request.prompt_length,
            **state,
            snapshot=request.saved.get(request.computed, -1),
        )


def play(host, drafts=0):
    scene = Scene(host, drafts)
    first = Request([*random_tokens(3), 70, 71, 70, 71], NARROW, save_at=[8])
    second = Request([70], GREEDY, save_at=range(2, 3 + drafts))
    scene.step(first)  # too long for a graph
    scene.step(first, second)  # a prompt of one token joins
    scene.step(second, first)
    second, third = scene.reopen(second, PENALISED), Request([71], NUCLEUS)
    scene.step(third, first, second)
    scene.step(second, first)
    scene.close(first)
    fourth = Request([70], ALTERNATING)  # at the first one's seat
    scene.step(second, fourth)
    scene.step(fourth, third)
    scene.close(fourth)
    scene.step(second)
    return scene


def assert_same(ours, expected, tolerance):
    def scores(result):
        return [*result.scores, *(result.prompt_scores or ())]

    for one, other in zip(ours.results, expected.results, strict=True):
        assert (one.tokens, one.drafted, one.fault) == (other.tokens, other.drafted, None)
        for score, wanted in zip(scores(one), scores(other), strict=True):
            logprobs = [wanted.logprob, *wanted.top_logprobs]
            assert [score.logprob, *score.top_logprobs] == pytest.approx(logprobs, abs=tolerance)


def replay_against_the_reference(folder, method, kernels="triton", dtype="float32", tolerance=1e-4):
    """Return how many steps were replayed."""
    drafts = 2 * bool(method)
    speculation = method and Speculation(method=method, drafts=drafts, longest_match=3)
    sizes = {"speculation": speculation, "page_size": 4, "max_length": 32, "dtype": dtype}
    device = DeviceSpec(graph_sizes=(7,) if method else (1, 3), max_rows=3, max_leases=3, is_named=True)
    with taping():
        ours = play(host := Host(folder, kernels, device=device, **sizes), drafts)
    assert_same(ours, play(Host(folder, "reference", **sizes), drafts), tolerance)
    assert ours.in_python == ["forward sample", "", "", "", "", "sample", "sample", ""]
    if method:
        assert {len(one.tokens) > 1 for one in ours.results if one.drafted} == {True, False}
    return host.runner.stepper.replays.replayed_steps


def replay_adapters(folder, adapters):
    """Rows change their places and their adapters between replays. Return how many steps were replayed."""
    lora, scenes = LoraSpec(slots=2, rank=16, dtype="float32"), []
    device = DeviceSpec(graph_sizes=(3,), max_rows=3, max_leases=3, is_named=True)
    for kernels, own in (("triton", {"device": device}), ("reference", {})):
        with taping():
            scenes.append(scene := Scene(host := Host(folder, kernels, lora=lora, max_length=32, **own), 0))
        modules = host.runner.loaded.adapters.layers.modules
        one, two, three = (
            read_adapter(path, modules, lora, partial(find_tensors, folder)) for path in adapters
        )

        def load(slot, adapter, host=host):
            piece = AdapterPiece(slot, adapter.digest, adapter.factors, is_first=True, is_last=True)
            host.runner.execute(Plan(0, 0, [], [], [], adapter_pieces=(piece,)))
            return Request(random_tokens(2), NARROW, adapter=adapter.digest)

        first, second, base = load(0, one), load(1, two), Request([70], GREEDY)
        scene.step(first, base, second)
        scene.step(second, first, base)
        scene.step(base)
        scene.close(first)
        scene.step(third := load(0, three))
        scene.step(base, third)
    assert_same(*scenes, 1e-4)
    return scenes[0].in_python.count("")


def start_with_a_stale_input(folder, name, is_named):
    """The graph reads a copy of one array, as it would if a kernel's launcher had made one on the host."""

    def stale(work):
        (batch,) = work.args
        part = "inputs" if name in batch.inputs._fields else "leases"
        arrays = getattr(batch, part)
        copied = arrays._replace(**{name: getattr(arrays, name).clone()})
        return capture(partial(work.func, dataclasses.replace(batch, **{part: copied})))

    device = DeviceSpec(graph_sizes=(2,), max_rows=2, max_leases=3, is_named=is_named)
    with taping(stale), mock.patch.object(startup, "logging") as logging:
        try:
            host = Host(folder, "triton", device=device, page_size=4)
        except StartupError as error:
            return str(error)
    assert_same(play(host), play(Host(folder, "reference")), 1e-4)
    assert host.runner.stepper.replays.replayed_steps == 0
    return [call.args[1] for call in logging.getLogger().warning.call_args_list]


def check_in_bfloat16(folder):
    """A false alarm would refuse to start on sound kernels."""
    speculation, device = Speculation(method="mtp", drafts=2), DeviceSpec(graph_sizes=(4,))
    spec = worker_spec(folder, "triton", dtype="bfloat16", device=device, speculation=speculation)
    kernels = open_trial("bfloat16").kernels
    with true_floats():
        for operation in checks_for(spec):
            check(operation, spec, kernels, ReferenceKernels())


def count_passes(folder, does_fail):
    """Ranks wait for each other in every pass, so one whose capture fails must still run them all."""

    def flaky(work):
        work()
        if does_fail:
            raise RuntimeError("capture failed")
        return work

    device = DeviceSpec(graph_sizes=(2,), max_rows=2, max_leases=2)
    with (
        taping(flaky),
        mock.patch.object(Linear, "lookup", autospec=True, side_effect=Linear.lookup) as lookups,
    ):
        Host(folder, "triton", device=device)
    return [len(call.args[1]) for call in lookups.call_args_list]
