"""A step's bare tokens, on their way to the requests and their readers. The test plays the core."""

import asyncio
from dataclasses import replace

import pytest

from ninelives import InvalidRequest, RequestFailed
from ninelives.actors.memory import Account, MemoryBudget
from ninelives.chaos.sim.clock import VirtualLoop
from ninelives.lifecycle.costs import TOKEN_BYTES
from ninelives.lifecycle.states import State
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.grammar import Grammar
from ninelives.messages.requests import Admission, Deliver, Hints, Output, Withdraw
from ninelives.messages.steps import RowResult, Sampling
from ninelives.text.grammars.spec import GrammarSpec, read_structured_outputs, write_grammar_spec
from ninelives.text.tokenizer import byte_tokenizer
from tests.support.streams import bare_stream

TOKENIZER = byte_tokenizer()
VALID = ValidRequest((1,), 0, 200, Sampling(), frozenset(), (), False, True, 0, "", Hints())


def running(count):
    """So many requests, each of which has said "a"."""
    supervisor = RequestSupervisor(TOKENIZER, 9, lambda: 0.0)
    requests = supervisor.spawn([VALID] * count)[0]
    for one in requests:
        supervisor.handle(Deliver([Admission(one.id, 0), Output(one.id, 1, RowResult(tuple(b"a")))]))
    return supervisor, requests


@pytest.mark.parametrize("bad", [(2, 3, ord("b")), (2, 2, -1)], ids=["position", "token"])
def test_a_token_that_cannot_be_taken_fails_only_its_own_request(bad):
    supervisor, requests = running(3)
    withdrawal, progress, incident, _ = supervisor.handle(Deliver([], [(1, 2, 98), bad, (3, 2, 99)]))
    assert [one.state for one in requests] == [State.RUNNING, State.FAILED, State.RUNNING]
    assert ["".join(one.texts) for one in requests] == ["ab", "a", "ac"]
    assert isinstance(requests[1].error, RequestFailed)
    assert (withdrawal, progress.output_tokens, incident.requests) == (Withdraw([2]), 2, [2])


def test_a_grammar_that_is_too_large_while_its_request_waits_is_the_clients_fault():
    spec = write_grammar_spec(GrammarSpec(read_structured_outputs({"regex": "a"}), None))
    supervisor = RequestSupervisor(TOKENIZER, 9, lambda: 0.0)
    (waiting,), _ = supervisor.spawn([replace(VALID, sampling=Sampling(grammar=Grammar(spec)))])
    supervisor.handle(Deliver([Output(waiting.id, 1, RowResult(fault="grammar too large"))]))
    assert isinstance(waiting.error, InvalidRequest)
    assert "the largest of the grammars" in str(waiting.error)


def test_a_reader_hears_of_each_token_when_it_waits_and_is_charged_for_each_when_it_does_not():
    async def read():
        (supervisor, requests), budget = running(1), MemoryBudget(1 << 30)

        async def start(record):
            return requests

        charge = Account(budget, "").charge()
        async with bare_stream(start, supervisor.stop, TOKENIZER, charge=charge) as stream:
            for position, text in enumerate(["ab", "c", "d"], 2):
                reading = asyncio.create_task(anext(stream))
                await asyncio.sleep(1)
                supervisor.handle(Deliver([], [(1, position, ord(text[-1]))]))
                assert (await asyncio.wait_for(reading, 1)).text == text
            for position in range(5, 150):
                supervisor.handle(Deliver([], [(1, position, ord("e"))]))
                assert budget.used_bytes >= position * TOKEN_BYTES
            assert (await anext(stream)).text.startswith("eeee")

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(read())
