"""The scheduler with a real pool. The test plays the device and the requests."""

from collections import Counter, deque

from ninelives.actors.mailbox import Mailbox
from ninelives.blocks.pool import BlockPool
from ninelives.messages.media import MediaSpan
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.reports import SpansEncoded
from ninelives.messages.requests import Job, Output, Recall, Submit, Withdraw
from ninelives.messages.scheduling import Launch, Retired
from ninelives.messages.steps import GrammarCost, RowResult, Sampling, StepResult
from ninelives.scheduler.policy import Policy
from ninelives.scheduler.scheduler import Scheduler
from ninelives.specs.capacity import Capacity


def events_of(delivery):
    """With each of its bare tokens as the `Output` that it stands for."""
    outputs = [Output(request, end, RowResult((token,))) for request, end, token in delivery.tokens]
    return outputs + delivery.events


class Replica:
    """A step takes `step_s`, `token_s` for each token, and its masks. Recalled requests come back."""

    def __init__(
        self,
        *,
        seats=8,
        pages=4096,
        step_tokens=256,
        by_priority=False,
        step_s=0.01,
        token_s=0.0,
        prefix_caching=False,
        **more,
    ):
        policy = Policy(
            max_running=seats, max_steps_in_flight=2, page_size=4, by_priority=by_priority, **more
        )
        pool = BlockPool(1, Capacity(page_size=4, num_pages=pages), prefix_caching=prefix_caching)
        actors = Scheduler(1, policy, step_tokens), pool
        self._mailbox = Mailbox({kind: actor.handle for actor in actors for kind in actor.accepts})
        self._costs_s, self._in_flight, self._jobs, self._names = (step_s, token_s), deque(), {}, {}
        self._logs = {}
        self.grammar_costs = {}  # by a call's name: seconds and bytes for each row
        self.steps = []  # for each, the tokens by the name of their call
        self.outputs, self.preempted, self.faults = Counter(), Counter(), {}
        self.clock_s = 0.0
        self.plans, self.non_finite = [], set()  # the calls whose chunks fail

    def call(self, name, tenant="", n=1, prompt=2, output=1000, priority=0, grammar=None):
        first, sampling = len(self._names) + 1, Sampling(grammar=grammar)
        for request in range(first, first + n):
            self._names[request], self._logs[request] = name, (request,) * prompt
            self._jobs[request] = lambda request=request: Job(
                request, priority, PromptKey(self._logs[request]), prompt, prompt + output, prompt, sampling,
                tenant=tenant, call=first,
            )  # fmt: skip
        self._post(Submit([self._jobs[request]() for request in range(first, first + n)]))

    def ask(self, name, *parts, tenant="", output=1):
        """A part is so many tokens of text, or a picture: its name and its length."""
        request, log, media = len(self._names) + 1, [], []
        for part in parts:
            if isinstance(part, tuple):
                media.append(MediaSpan(len(log), part[1], part[0].encode(), 1, 1, part[1]))
            log += [0] * part[1] if isinstance(part, tuple) else [1] * part
        pixels = {span.digest: bytes(3072 * span.length) for span in media}
        self._names[request], self._logs[request] = name, tuple(log)
        self._jobs[request] = lambda: Job(
            request, 0, PromptKey(self._logs[request], media=tuple(media)), len(log), len(log) + output,
            len(log), Sampling(), tenant=tenant, pixels=pixels,
        )  # fmt: skip
        self._post(Submit([self._jobs[request]()]))

    def run(self, steps):
        for _ in range(steps):
            if not self._in_flight:
                return
            launch = self._in_flight.popleft()
            plan, names = launch.plan, [self._names[request] for request in launch.requests]
            costs = [
                GrammarCost(row.lease, cost[0], *cost)
                for row, name in zip(plan.rows, names, strict=True)
                if (cost := self.grammar_costs.get(name))
            ]
            step_s, token_s = self._costs_s
            elapsed_s = step_s + token_s * plan.tokens
            elapsed_s += sum(cost.mask_s for cost in costs)
            self.clock_s += elapsed_s
            rows = [
                RowResult(fault="non-finite logits")
                if name in self.non_finite and row.end > row.start
                else RowResult((7,) if row.end >= len(self._logs[request]) else ())
                for row, request, name in zip(plan.rows, launch.requests, names, strict=True)
            ]
            compiled = tuple(ahead.lease for ahead in plan.grammars)
            self._post(Retired(1, launch, StepResult(1, plan.step, rows, compiled, elapsed_s, tuple(costs))))

    def speeds(self, steps):
        """Tokens a second by call, over so many further steps."""
        before, start_s = self.outputs.copy(), self.clock_s
        self.run(steps)
        return {name: count / (self.clock_s - start_s) for name, count in (self.outputs - before).items()}

    def _post(self, message):
        ended, recalled = [], []
        for effect in self._mailbox.exchange(message):
            if isinstance(effect, Launch):
                self._in_flight.append(effect)
                self.plans.append(effect.plan)
                self.steps.append(tokens := Counter())
                for request, row in zip(effect.requests, effect.plan.rows, strict=True):
                    tokens[self._names[request]] += row.end - row.start
                continue
            for event in () if isinstance(effect, SpansEncoded) else events_of(effect):
                name = self._names[event.request]
                if isinstance(event, Recall):
                    self.preempted[name] += 1
                    recalled.append(event.request)
                elif isinstance(event, Output):
                    self._logs[event.request] += event.result.tokens
                    self.outputs[name] += len(event.result.tokens)
                    if event.result.fault:
                        self.faults[name] = event.result.fault
                    job = self._jobs[event.request]()
                    if event.result.fault or len(job.key.tokens) == job.max_length:
                        ended.append(event.request)
        if ended:
            self._post(Withdraw(ended))
        if jobs := [self._jobs[request]() for request in recalled if request not in ended]:
            self._post(Submit(jobs))
