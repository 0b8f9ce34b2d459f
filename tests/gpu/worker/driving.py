"""A small stand-in for the host, which drives a Runner with plans."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from msgspec.structs import replace

from ninelives.config.files import read_model
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.startup import start
from ninelives.messages.media import MediaSpan, Pixels, span_around
from ninelives.messages.steps import Encode, Opening, Plan, Row, RowResult, Sampling, Score
from ninelives.specs.encoder import whole_span_tokens
from ninelives.specs.worker import WorkerSpec
from tests.support.tiny_oracle import load_oracle

BACKENDS = ["reference", "cpu"]
SCORED = Sampling(seed=3, logprobs=3, prompt_logprobs=3)


def worker_spec(folder: Path, kernels: str = "cpu", **changes) -> WorkerSpec:
    settings = {"dtype": "float32", "page_size": 16, "num_pages": 128, "max_length": 512}
    model, _ = read_model(Path(folder))
    if speculation := changes.get("speculation"):
        model = replace(model, loads_mtp=speculation.method == "mtp")
    settings |= {"max_step_tokens": 2048, "num_slots": 32 if model.recurrent.layers else 0} | changes
    return WorkerSpec(folder=str(folder), model=model, kernels=kernels, **settings)


def load(spec: WorkerSpec) -> Runner:
    return start(spec, lambda done, total: None)[0]


def canary_of(spec: WorkerSpec) -> list[float]:
    return start(spec, lambda done, total: None)[1].canary


def random_tokens(count: int, seed: int = 0, below: int = 256) -> list[int]:
    return random.Random(seed).choices(range(10, below), k=count)


def oracle_logprobs(folder: Path | str, logs: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    model = load_oracle(folder)
    with torch.no_grad():
        return [model(torch.tensor([log])).logits[0].log_softmax(1) for log in logs]


@dataclass
class Request:
    tokens: list[int]
    sampling: Sampling = SCORED
    prompt_length: int = 0
    lease: int | None = None
    computed: int = 0
    pages: list[int] = field(default_factory=list)
    scores: dict[int, Score] = field(default_factory=dict)  # by position
    save_at: Sequence[int] = ()  # positions, for a model with recurrent state
    saved: dict[int, int] = field(default_factory=dict)  # slots by position
    snapshot: int = -1
    spans: tuple[MediaSpan, ...] = ()
    pixels: Pixels = field(default_factory=dict)
    adapter: str = ""

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = self.prompt_length or len(self.tokens)

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Host:
    """Hands out pages and slots in a shuffled order, and never the same one twice."""

    def __init__(self, folder: Path, kernels: str = "cpu", **changes) -> None:
        self.spec = worker_spec(folder, kernels, **changes)
        self.runner = load(self.spec)
        self.runner.takes_every_draft = True
        self._free = random.Random(0).sample(range(self.spec.num_pages), self.spec.num_pages)
        self._slots = random.Random(0).sample(range(self.spec.num_slots), self.spec.num_slots)
        self._leases = 0
        self._encoded: set[bytes] = set()

    def step(self, requests: Sequence[Request], chunk: int = 10**6, drafts: int = 0) -> list[RowResult]:
        openings, rows, encodes = [], [], []
        for request in requests:
            known = len(request.pages)
            if request.lease is None:
                request.lease, known = self._leases, 0
                self._leases += 1
                tokens = tuple(request.tokens)
                state = (self._slots.pop() if self.spec.num_slots else -1, request.snapshot)
                openings.append(
                    Opening(
                        request.lease,
                        tokens,
                        request.prompt_length,
                        request.sampling,
                        1,
                        *state,
                        media=request.spans,
                        adapter=request.adapter,
                    )
                )
            end = min(len(request.tokens), request.computed + chunk)
            if whole_span_tokens(self.spec.model) and (cut := span_around(request.spans, end)):
                end = cut.end
            for span in request.spans:
                if span.start < end and request.computed < span.end and span.digest not in self._encoded:
                    self._encoded.add(span.digest)
                    encodes.append(Encode(request.lease, span, 1, 1.0, request.pixels[span.digest], 1e9))
            while len(request.pages) * self.spec.page_size < end + drafts:
                request.pages.append(self._free.pop())
            due = [
                at for at in request.save_at if request.computed < at <= end + drafts and self.spec.num_slots
            ]
            due = [at for at in due if at not in request.saved]
            saves = tuple((position, self._slots.pop()) for position in due)
            request.saved.update(saves)
            rows.append(
                Row(request.lease, request.computed, end, tuple(request.pages[known:]), saves, 0, drafts)
            )
        results = self.runner.execute(Plan(0, 0, [], openings, rows, encodes=tuple(encodes))).rows
        for request, row, result in zip(requests, rows, results, strict=True):
            request.computed = row.end + len(result.tokens[1:])
            request.scores.update(enumerate(result.prompt_scores or [], row.start + 1))
            request.scores.update(enumerate(result.scores, row.end))
            request.tokens += result.tokens
        return results

    def generate(self, requests: Sequence[Request], count: int, chunk: int = 10**6) -> None:
        while running := [request for request in requests if len(request.output) < count]:
            assert not any(result.fault for result in self.step(running, chunk))

    def after_hit(self, donor: Request, pages: int) -> Request:
        """The donor's prompt again, starting after its first pages."""
        prompt, start = donor.tokens[: donor.prompt_length], pages * self.spec.page_size
        snapshot = donor.saved.get(start, -1)
        hit = {"computed": start, "pages": donor.pages[:pages], "snapshot": snapshot}
        return Request(prompt, donor.sampling, spans=donor.spans, pixels=donor.pixels, **hit)
