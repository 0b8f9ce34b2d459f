"""No wait in the queue is endless. The test plays the core, on a virtual clock."""

import asyncio

import pytest

from ninelives import EngineBusy
from ninelives.chaos.sim.clock import VirtualLoop
from ninelives.lifecycle.queue_timeout import MIN_REQUEUED_S
from ninelives.lifecycle.supervisor import RequestSupervisor
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.requests import Admission, Deliver, Hints, Recall
from ninelives.messages.steps import Sampling
from ninelives.text.tokenizer import byte_tokenizer
from tests.support.streams import bare_stream

VALID = ValidRequest((1,), 0, 9, Sampling(), frozenset(), (), False, True, 0, "", Hints())


async def wait_in_vain(events):
    clock, tokenizer = asyncio.get_running_loop().time, byte_tokenizer()
    supervisor = RequestSupervisor(tokenizer, 9, clock)

    async def start(record):
        return supervisor.spawn([VALID])[0]

    async with bare_stream(start, supervisor.stop, tokenizer, queue_timeout_s=5) as stream:
        supervisor.handle(Deliver(events))
        with pytest.raises(EngineBusy, match="in the queue"):
            await anext(stream)
    return clock()


@pytest.mark.parametrize(
    ("events", "ends_at"), [([], 5), ([Admission(1, 0), Recall(1, "preempted")], 5 + MIN_REQUEUED_S)]
)
def test_a_request_that_is_never_admitted_or_never_readmitted_fails(events, ends_at):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(wait_in_vain(events)) == ends_at
