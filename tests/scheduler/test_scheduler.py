"""The scheduler with a real pool. The test plays the device."""

from collections import deque

from ninelives.actors.mailbox import Mailbox
from ninelives.blocks.pool import BlockPool
from ninelives.messages.grammar import Grammar
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.requests import Job, Recall, Submit
from ninelives.messages.scheduling import Launch, PrefillBudget, Retired
from ninelives.messages.steps import RowResult, Sampling, StepResult
from ninelives.scheduler.policy import Policy
from ninelives.scheduler.scheduler import Scheduler
from ninelives.specs.capacity import Capacity


class Bench:
    def __init__(self, *, pages=64, step_tokens=16, max_running=8, by_priority=False, prefill_budget=None):
        policy = Policy(
            max_running=max_running,
            max_steps_in_flight=2,
            page_size=4,
            by_priority=by_priority,
            prefill_budget=prefill_budget,
        )
        pool = BlockPool(1, Capacity(page_size=4, num_pages=pages), prefix_caching=False)
        actors = Scheduler(1, policy, step_tokens), pool
        self.mailbox = Mailbox({kind: actor.handle for actor in actors for kind in actor.accepts})
        self.in_flight = deque()
        self.lengths = {}
        self.steps = []  # for each, {request: tokens}
        self.preempted = []

    def post(self, message):
        for effect in self.mailbox.exchange(message):
            if isinstance(effect, Launch):
                self.in_flight.append(effect)
                rows = zip(effect.requests, effect.plan.rows, strict=True)
                self.steps.append({request: row.end - row.start for request, row in rows})
            else:
                self.preempted += [event.request for event in effect.events if isinstance(event, Recall)]

    def submit(self, *prompts, grammar=None):
        """Each is (request, length, priority)."""
        self.lengths |= {request: length for request, length, _ in prompts}
        jobs = [
            Job(r, priority, PromptKey((r,) * n), n, n + 50, n, Sampling(grammar=grammar))
            for r, n, priority in prompts
        ]
        self.post(Submit(jobs))

    def retire(self, steps=1):
        for _ in range(steps):
            launch = self.in_flight.popleft()
            rows = zip(launch.requests, launch.plan.rows, strict=True)
            results = [RowResult((7,) if row.end >= self.lengths[r] else ()) for r, row in rows]
            self.post(Retired(1, launch, StepResult(1, launch.plan.step, results)))


def test_the_second_step_is_planned_before_the_first_returns():
    bench = Bench()
    bench.submit((1, 5, 0))
    assert bench.steps == [{1: 5}, {1: 1}]


def test_a_long_prompt_is_chunked_around_running_streams():
    bench = Bench()
    bench.submit((1, 5, 0))
    bench.submit((2, 40, 0))
    bench.retire(4)
    assert bench.steps[2:] == [{1: 1, 2: 15}, {1: 1, 2: 15}, {1: 1, 2: 10}, {1: 1, 2: 1}]


def test_beside_a_stream_chunks_shrink_as_the_context_grows():
    bench = Bench(pages=256, step_tokens=100, prefill_budget=PrefillBudget(1000, per_token=10, per_context=1))
    bench.submit((1, 5, 0))
    bench.submit((2, 150, 0))
    bench.retire(12)
    assert [step[2] for step in bench.steps[2:12]] == [36, 19, 14, 12, 11, 10, 9, 8, 8, 8]
    assert all(step[1] == 1 for step in bench.steps[2:12])


def test_prompts_that_hold_up_no_stream_get_the_whole_budget():
    bench = Bench(pages=256, step_tokens=100, prefill_budget=PrefillBudget(1000, per_token=10, per_context=1))
    bench.submit((1, 250, 0))
    assert bench.steps == [{1: 100}, {1: 100}]


def test_long_logs_are_admitted_a_few_to_a_step_whatever_the_budget():
    bench = Bench(pages=50_000, step_tokens=200_000)
    bench.submit(*((request, 40_000, 0) for request in (1, 2, 3, 4)))
    assert [list(step) for step in bench.steps] == [[1, 2], [1, 2, 3, 4]]


def test_an_idle_replica_opens_a_few_grammars_and_compiles_the_rest_ahead():
    for grammar, rows in ((Grammar("a grammar spec"), [4, 4]), (Grammar(bad_words=((9,),)), [8, 8])):
        bench = Bench()
        bench.submit(*((request, 1, 0) for request in range(1, 9)), grammar=grammar)
        assert [len(step) for step in bench.steps] == rows


def test_priority_orders_the_queue_only_under_that_policy():
    for by_priority, first in ((False, 1), (True, 3)):
        bench = Bench(max_running=1, by_priority=by_priority)
        bench.submit((1, 2, 5), (2, 2, 0), (3, 2, -1))
        assert list(bench.steps[0]) == [first]


def test_one_shortage_preempts_one_request_and_it_is_the_newest():
    bench = Bench(pages=6, step_tokens=64)
    bench.submit((1, 8, 0), (2, 5, 0), (3, 5, 0))
    bench.retire(2)
    assert bench.preempted == [3]
    assert 1 in bench.steps[-1]


def test_the_oldest_request_is_never_preempted_even_at_the_worst_priority():
    bench = Bench(pages=4, step_tokens=64, by_priority=True)
    bench.submit((1, 8, 9), (2, 8, 0))
    bench.retire(2)
    assert bench.preempted == [2]
