"""The real actors and a real runner, on a device that finishes a step only when someone waits for it.

Nothing is timed. The order of the device's calls shows what the worker waited for, and when.
"""

import socket
import threading
from collections import deque
from pathlib import Path

import msgspec
import pytest

from ninelives.actors.mailbox import Mailbox
from ninelives.blocks.pool import BlockPool
from ninelives.gpu import wire
from ninelives.gpu.step import GpuStep
from ninelives.gpu.worker import loop
from ninelives.gpu.worker.constraint import Constraint
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import assemble
from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Job, Output, Submit, Withdraw
from ninelives.messages.steps import Opening, Plan, Row, Sampling
from ninelives.messages.workers import Load, Loaded
from ninelives.scheduler.policy import Policy
from ninelives.scheduler.scheduler import Scheduler
from ninelives.specs.capacity import Capacity
from ninelives.specs.speculation import Speculation
from ninelives.text.grammars.matcher import Matchers
from tests.gpu.worker.driving import Host, Request, random_tokens, worker_spec
from tests.scheduler.playing import events_of
from tests.support.tiny import write_tiny
from tests.text.support import Host as TextHost

OUTPUT = 24
FEW = {"allowed_token_ids": (30, 31), "temperature": 2.0, "logprobs": 1}  # so that drafts are often right
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.05}


class LazyKernels(CpuKernels):
    is_asynchronous = True

    def __init__(self):
        super().__init__()
        self.events = []
        self.steps = 0  # whose sampler has been queued

    def flag_non_finite(self, x, batch):
        super().flag_non_finite(x, batch)
        self.events.append(("forward", self.steps + 1))

    def accept(self, batch):
        super().accept(batch)
        self.steps += 1
        self.events.append(("sampled", self.steps))

    def fetch(self, *arrays):
        return LazyFetch(super().fetch(*arrays), self.events, self.steps)

    def download(self, x):
        raise AssertionError("a step waited for its activations")


class LazyFetch:
    def __init__(self, fetch, events, step):
        self._fetch, self._events, self._event = fetch, events, ("read", step)

    def is_ready(self):
        return self._event in self._events

    def wait(self):
        if not self.is_ready():
            self._events.append(self._event)
        return self._fetch.wait()


class Replica:
    """The worker's loop, with the actors in place of its socket."""

    def __init__(self, spec):
        kernels = LazyKernels()
        self.events, self.outputs, self.plans, self.accepted = kernels.events, {}, [], 0
        self._executor = loop.Executor(Runner(spec, assemble(spec, kernels, lambda *_: None, 1 << 40)))
        sizes = {"page_size": spec.page_size, "num_pages": spec.num_pages, "num_slots": spec.num_slots}
        policy = Policy(
            max_running=4,
            max_steps_in_flight=2,
            page_size=spec.page_size,
            by_priority=False,
            drafts=spec.max_drafts,
        )
        actors = Scheduler(1, policy, 64), BlockPool(1, Capacity(**sizes), prefix_caching=True), GpuStep()
        self._mailbox = Mailbox({kind: actor.handle for actor in actors for kind in actor.accepts})
        self._inbox, self._stops = deque(), {}

    def submit(self, request, prompt, sampling):
        self.outputs[request], self._stops[request] = [], sampling.stop_token_ids
        length = len(prompt)
        self._post(
            Submit([Job(request, 0, PromptKey(tuple(prompt)), length, length + OUTPUT, length, sampling)])
        )

    def run(self, until=lambda: False):
        while (self._inbox or self._executor.in_flight) and not until():
            if self._executor.should_collect() or not self._inbox:
                self._post(self._executor.collect())
            else:
                self._executor.launch(self._inbox.popleft())

    def _post(self, message):
        for effect in list(self._mailbox.exchange(message)):
            if isinstance(effect, Plan):
                self._inbox.append(effect)
                self.plans.append(effect)
                continue
            for event in (event for event in events_of(effect) if isinstance(event, Output)):
                output, tokens = self.outputs[event.request], event.result.tokens
                assert not event.result.fault
                output += tokens
                self.accepted += len(tokens[1:])
                if tokens and (len(output) == OUTPUT or tokens[-1] in self._stops[event.request]):
                    self._post(Withdraw([event.request]))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


def one_step_at_a_time(spec, prompt, sampling):
    host, request = (
        Host(Path(spec.folder), vocabulary=spec.vocabulary),
        Request(prompt, sampling),
    )
    while len(request.output) < OUTPUT and not set(request.output[-1:]) & set(sampling.stop_token_ids):
        host.step([request])
    return request.output


@pytest.mark.parametrize("penalties", [{}, PENALTIES], ids=["plain", "penalties"])
@pytest.mark.parametrize("method", [None, "ngram", "mtp"])
def test_each_step_is_launched_before_the_last_is_read(hybrid, method, penalties):
    speculation = method and Speculation(method=method, drafts=3)
    spec = worker_spec(hybrid, speculation=speculation, page_size=4)
    replica = Replica(spec)
    requests = [
        (random_tokens(3 + 5 * seed, seed), Sampling(seed=seed, **FEW, **penalties)) for seed in range(5)
    ]
    stopping = {"stop_token_ids": (31,), "min_tokens": 7}  # its row in the next step is discarded
    requests[1] = requests[1][0], msgspec.structs.replace(requests[1][1], **stopping)
    for number, request in enumerate(requests):
        replica.submit(number, *request)
    replica.run()
    assert list(replica.outputs.values()) == [one_step_at_a_time(spec, *request) for request in requests]
    assert len(replica.outputs[1]) < OUTPUT
    assert bool(replica.accepted) == bool(method)
    events, last = replica.events, max(step for _, step in replica.events)
    assert last > 8
    for step in range(1, last):
        assert events.index(("sampled", step + 1)) < events.index(("read", step)), step


@pytest.mark.parametrize("method", [None, "ngram"])
def test_a_grammar_waits_for_the_last_token_only_once_the_forward_pass_is_queued(tiny, method, monkeypatch):
    text = TextHost(tiny)
    valid = text.valid(structured_outputs={"regex": "(ab|ba){99}"})
    speculation = method and Speculation(method=method, drafts=3)
    spec = worker_spec(tiny, vocabulary=text.spec.vocabulary, speculation=speculation)
    expected, replica = one_step_at_a_time(spec, valid.prompt, valid.sampling), Replica(spec)
    masks, events = Constraint.masks, replica.events
    monkeypatch.setattr(Constraint, "masks", lambda *given: events.append("masks") or masks(*given))
    replica.submit(0, valid.prompt, valid.sampling)
    replica.run()
    assert replica.outputs[0] == expected
    at = events.index(("forward", 4))
    assert events[at : at + 4] == [("forward", 4), ("read", 3), "masks", ("sampled", 4)]


def test_steps_go_on_while_a_grammar_compiles(tiny, monkeypatch):
    text, may_finish, compile_now = TextHost(tiny), threading.Event(), Matchers.compile
    valid = text.valid(structured_outputs={"regex": "(ab|ba){99}"})
    spec = worker_spec(tiny, vocabulary=text.spec.vocabulary)
    expected, replica = one_step_at_a_time(spec, valid.prompt, valid.sampling), Replica(spec)
    monkeypatch.setattr(Matchers, "compile", lambda *given: may_finish.wait(60) and compile_now(*given))
    replica.submit(0, [20, 21], Sampling())
    replica.submit(1, valid.prompt, valid.sampling)
    replica.submit(2, [22, 23], Sampling())
    replica.run(until=lambda: len(replica.outputs[2]) == OUTPUT // 2)
    assert any(plan.grammars for plan in replica.plans)
    assert not replica.outputs[1]
    may_finish.set()
    replica.run()
    assert replica.outputs[1] == expected


def test_the_loop_takes_the_next_plan_from_its_socket_before_it_waits(tiny, monkeypatch):
    spec, kernels = worker_spec(tiny), LazyKernels()
    opening = Opening(0, (20, 21), 2, Sampling(), 2)
    plans = [Plan(1, 1, [], [opening], [Row(0, 0, 2, (0,))]), Plan(1, 2, [], [], [Row(0, 2, 3, ())])]
    ours, theirs = socket.socketpair()
    host = loop.HostSocket(theirs.detach())
    monkeypatch.setattr(loop.gc, "freeze", lambda: None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def open_device(spec, on_progress):
        return Runner(spec, assemble(spec, kernels, on_progress, 1 << 40)), Loaded([])

    with ours, host._socket, pytest.raises(ConnectionError):
        ours.sendall(b"".join(map(wire.frame, [Load(msgspec.msgpack.encode(spec)), *plans])))
        ours.shutdown(socket.SHUT_WR)
        loop._serve(host, lambda: open_device)
    assert [event for event in kernels.events if event[0] != "forward"] == [
        ("sampled", 1),
        ("sampled", 2),
        ("read", 1),
    ]
