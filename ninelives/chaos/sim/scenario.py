"""Draws a deployment and its traffic from a seed, favouring tiny pools and awkward sizes."""

from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any, Literal

import msgspec

from ninelives.blocks.windows import PROMPT_TAIL
from ninelives.chaos.sim.model import BYTES, VOCAB_SIZE, Mark
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import Deployment, resolve
from ninelives.config.settings import EngineSettings
from ninelives.specs.capacity import Capacity
from ninelives.specs.model import AttentionSpec, ModelSpec, RecurrentSpec, RopeSpec

MAX_LENGTH = 72
ANCHOR_GAP = 6  # in place of a chat template, each prompt's anchor stands this far before its end
LAST_PROMPT = (1, 1, 2, 3, 5, 8, 13)  # sent when all else has ended
WINDOWS = (1, 2, 5, 8, 9, 16, 23, 100)
WINDOW_SHARE = 0.45  # of the seeds
STEP_TIMEOUT_S = 2.5  # a group takes 2 s to settle why it failed

FaultMode = Literal["none", "transient", "poison flood", "all broken", "one survivor"]
"""No faults; faults that pass; a flood of poison; or machines that break for good, all or all but one."""

SPEC = ModelSpec(
    family="qwen3",
    vocab_size=VOCAB_SIZE,
    hidden_size=1,
    num_layers=3,
    num_heads=6,
    num_kv_heads=1,
    head_dim=2,
    rotary_dim=2,
    mlp_width=6,
    norm_eps=0.0,
    rope=RopeSpec(rope_theta=1.0),
    max_length=MAX_LENGTH,
    tie_embeddings=True,
    stored_dtype="float32",
)


@dataclass
class Call:
    number: int
    arrives_s: float
    prompt: list[int]
    options: dict[str, Any]
    mark: Mark | None = None
    is_invalid: bool = False
    is_apart: bool = False  # it has a salt or a tenant of its own
    leaves_after_s: float | None = None
    reads_every_s: float = 0.0
    root: int = 0  # of the adapter that had its name when the call began


@dataclass
class Scenario:
    fault_mode: FaultMode
    deployment: Deployment
    duration_s: float  # over which the calls arrive
    calls: list[Call] = field(default_factory=list)

    @property
    def breaks_machines(self) -> bool:
        return self.fault_mode in ("all broken", "one survivor")


def draw_scenario(random: Random) -> Scenario:
    fault_modes: list[FaultMode] = ["none", "transient", "poison flood", "all broken", "one survivor"]
    (fault_mode,) = random.choices(fault_modes, [15, 71, 4, 4, 6])
    replicas = random.choice([2, 3] if fault_mode == "one survivor" else [1, 1, 1, 2, 2, 3])
    scenario = Scenario(fault_mode, _draw_deployment(random, replicas), random.choice([0.3, 2.0, 6.0]))
    prefixes = [_draw_tokens(random, random.randrange(40)) for _ in range(3)]
    poison_rate = {"none": 0.0, "poison flood": 0.6}.get(fault_mode, random.choice([0.0, 0.04, 0.1]))
    marks = [*Mark, *[Mark.KILL] * 6 * (replicas > 2)]  # it takes three to show how far that one spreads
    for number in range(random.randint(18, 28)):
        call = _draw_call(random, number, scenario, random.choice(prefixes))
        if random.random() < poison_rate:
            call.mark = Mark.CRASH if fault_mode == "poison flood" else random.choice(marks)
            call.prompt[random.randrange(len(call.prompt))] = int(call.mark)
        elif random.random() < 0.04:
            call.is_invalid = True
            call.prompt = random.choice([[], [VOCAB_SIZE], [1] * scenario.deployment.worker.max_length])
            call.options["max_tokens"] = 1
        scenario.calls.append(call)
    return scenario


def _draw_deployment(random: Random, replicas: int) -> Deployment:
    page_size = random.choice([1, 2, 3, 4, 8, 16])
    step_tokens = random.choice([1, 3, 7, 16, 16, 64, 64, 256])
    drafts = random.choice([0, 1, 3, 3, 6])
    settings = EngineSettings(
        enable_sleep_mode=True,
        block_size=page_size,
        num_gpu_blocks_override=random.choice([32, 48, 72, 72, 100, 160, 320]) // page_size,
        num_state_slots=random.choice([1, 2, 3, 5, 8, 40]),
        max_num_seqs=random.choice([1, 2, 4, 8, 32]),
        max_num_batched_tokens=step_tokens,
        max_num_queued_reqs=random.choice([8, 8192, 8192, 8192]),
        queue_timeout=random.choice([1.0, 3600.0, 3600.0, 3600.0, 3600.0]),
        enable_prefix_caching=random.random() < 0.85,
        scheduling_policy="priority" if random.random() < 0.3 else "fcfs",
        async_scheduling=random.random() < 0.8,
        warm_spare=random.random() < 0.7,
        step_timeout=STEP_TIMEOUT_S,
        tensor_parallel_size=random.choice([1, 1, 1, 2, 3]),
        data_parallel_size=replicas,
        speculative_config={"method": "ngram", "num_speculative_tokens": drafts} if drafts else None,
        enable_chunked_prefill=step_tokens < MAX_LENGTH or random.random() < 0.7,
    )
    deployment, replace = deploy(settings, draw_model(random)), msgspec.structs.replace
    worker, capacity = deployment.worker, deployment.capacity
    span, pages = capacity.window_span, capacity.num_window_pages
    if capacity.window:  # the resolver would not make its pool so small
        pages = random.choice([span, span + 1, 2 * span + 1, pages, *[window_pages_for_hits(capacity)] * 2])
    device = replace(worker.device, outlives=random.random() < 0.85)
    return replace(
        deployment,
        worker=replace(worker, device=device, num_window_pages=pages),
        capacity=replace(capacity, num_window_pages=pages),
    )


def window_pages_for_hits(capacity: Capacity) -> int:
    """A prompt keeps a window at its hit and a longer one at its end, and its chunks borrow as much again."""
    return 4 * capacity.window_span + 2 * capacity.pages_for(PROMPT_TAIL)


def draw_model(random: Random) -> ModelSpec:
    """The last layer may have a window, and then the others may have a shorter one."""
    spec, replace = SPEC, msgspec.structs.replace
    if has_window := random.random() < WINDOW_SHARE:
        window = random.choice(WINDOWS)
        last = AttentionSpec(layers=(2,), num_heads=6, num_kv_heads=1, head_dim=2, window=window)
        spec = replace(spec, other_attention=(last,), window=random.choice([0, 0, -(-window // 2)]))
    if random.random() < (0.25 if has_window else 0.65):
        spec = replace(spec, recurrent=RecurrentSpec(layers=(0,), value_heads=6))
    return spec


def deploy(settings: EngineSettings, spec: ModelSpec = SPEC) -> Deployment:
    deployment = resolve("hashes", Path(), spec, settings, Memory(64 * GIB, 64 * GIB))
    return msgspec.structs.replace(deployment, fingerprint="0")


def _draw_tokens(random: Random, count: int) -> list[int]:
    return [random.randrange(1, BYTES) for _ in range(count)]


def _draw_call(random: Random, number: int, scenario: Scenario, prefix: list[int]) -> Call:
    max_length = scenario.deployment.worker.max_length
    prompt = (prefix + _draw_tokens(random, random.choice([0, 1, 2, 5, 20])))[: max_length - 1] or [1]
    options: dict[str, Any] = {
        "seed": number,
        "max_tokens": random.choice([1, 2, 5, 12, 20, 30, 1000]),
        "n": random.choice([1, 1, 1, 1, 2, 3]),
        "priority": random.randrange(3),
        "logprobs": random.choice([None, 0]),
        "stop_token_ids": _draw_tokens(random, random.choice([0, 0, 8])),
        "cache_salt": random.choice(["", "", "", "salt"]),
        "tenant": random.choice(["a", "a", "a", "a", "b", "c"]),
        "wait": bool(number % 2),
    }
    match random.randrange(10):
        case 0:
            options["min_tokens"] = min(options["max_tokens"], max_length - len(prompt), 6)
        case 1:
            options["stop"] = list("aeiou")
        case 2:
            options |= {"prompt_logprobs": 0, "max_tokens": random.choice([0, 4])}
        case 3:
            options["data_parallel_rank"] = random.randrange(scenario.deployment.settings.data_parallel_size)
        case 4:
            options["session_id"] = random.choice("ab")
    call = Call(number, random.uniform(0, scenario.duration_s), prompt, options)
    if random.random() < 0.1:
        call.is_apart, options[random.choice(["cache_salt", "tenant"])] = True, str(number)
    if random.random() < 0.15:
        call.leaves_after_s = random.choice([0.005, 0.1, 1.0]) * random.random()
    if random.random() < 0.1:
        call.reads_every_s = random.choice([0.05, 2.0])
        call.leaves_after_s = random.choice([None, 3 * call.reads_every_s])
    return call
