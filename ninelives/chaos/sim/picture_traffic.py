"""Gives a scenario a vision tower, and its calls pictures: shared, alike, poisonous and broken."""

from dataclasses import replace as changed
from random import Random

from msgspec.structs import replace

from ninelives.chaos.sim.model import BYTES, Mark
from ninelives.chaos.sim.pictures import BROKEN_FILE, MAX_SPAN_TOKENS, PAD, Prompt, picture
from ninelives.chaos.sim.scenario import Call, Scenario
from ninelives.config.resolve import Deployment
from ninelives.specs.encoder import whole_span_tokens
from ninelives.specs.media import KindLimits, MediaSpec, Processing, QwenImages
from ninelives.specs.vision import VisionSpec

SHAPES = ((1, 1), (1, 3), (2, 2), (2, 3), (3, 4), (4, 5))
MARKS = (Mark.CRASH, Mark.HANG, Mark.KILL, Mark.OUT_OF_MEMORY, Mark.NON_FINITE)  # that a picture may have

_Layout = dict[int, tuple[int, int]]  # shapes, by where their spans begin


def has_pictures(seed: int) -> bool:
    return seed % 8 >= 6


def add_pictures(scenario: Scenario, random: Random) -> None:
    """Calls that begin alike get their spans at the same places, so that only the pixels tell them apart."""
    scenario.deployment = _with_tower(scenario.deployment, random)
    layouts = [_draw_layout(random) for _ in range(3)]
    for call in [call for call in scenario.calls if not call.is_invalid]:
        call.prompt = prompt = _with_spans(call.prompt, layouts[call.prompt[0] % len(layouts)], random)
        if not prompt.files or call.mark:
            continue
        start, roll = random.choice(list(prompt.files)), random.random()
        if roll < 0.05:
            call.is_invalid, prompt.files[start] = True, BROKEN_FILE
        elif roll < 0.12 and scenario.fault_mode == "transient":
            scenario.calls.append(_look_alike(call, prompt, len(scenario.calls), random))
            call.is_apart = False
            height, width = prompt.files[start][:2]
            call.mark = random.choice(MARKS)
            prompt.files[start] = picture(height, width, call.number, call.mark)


def _with_tower(deployment: Deployment, random: Random) -> Deployment:
    vision = VisionSpec(
        processor="qwen",
        num_layers=random.choice([1, 1, 4]),
        hidden_size=4,
        num_heads=1,
        num_kv_heads=1,
        head_dim=2,
        mlp_width=4,
        patch_size=1,
        merge_size=1,
        max_span_tokens=MAX_SPAN_TOKENS,
        image_token=PAD,
        is_bidirectional=random.random() < (0.7 if deployment.capacity.window else 0.25),
    )
    media = MediaSpec(
        processing=Processing(
            vision=vision, images=QwenImages(), videos=None, background=(0, 0, 0), max_source_pixels=1 << 10
        ),
        limits={"image": KindLimits(per_prompt=99, file_bytes=1 << 10, fetch_s=1.0)},
        allowed_domains=frozenset(),
        allowed_folder=None,
        follows_redirects=False,
        cache_bytes=1 << 13,
    )
    model = replace(deployment.worker.model, vision=vision)
    capacity = replace(deployment.capacity, whole_span_tokens=whole_span_tokens(model))
    pages = capacity.window and max(
        random.choice([0, capacity.num_window_pages]), capacity.least_window_pages
    )
    worker = replace(deployment.worker, model=model, num_window_pages=pages)
    return replace(deployment, worker=worker, capacity=replace(capacity, num_window_pages=pages), media=media)


def _draw_layout(random: Random) -> _Layout:
    layout, start = {}, 0
    for _ in range(random.randint(1, 5)):
        start += random.choice([0, 0, 1, 3, 9])
        height, width = layout[start] = random.choice(SHAPES)
        start += height * width
    return layout


def _with_spans(tokens: list[int], layout: _Layout, random: Random) -> Prompt:
    """Now and then the pad tokens get no picture."""
    prompt = Prompt(tokens, {})
    for start, (height, width) in layout.items():
        end = start + height * width
        if end <= len(tokens) and max(tokens[start:end]) < BYTES:
            prompt[start:end] = [PAD] * (end - start)
            if random.random() < 0.9:
                prompt.files[start] = picture(height, width, random.choice([0, 0, 0, 1, 2]))
    return prompt


def _look_alike(call: Call, prompt: Prompt, number: int, random: Random) -> Call:
    """It would be a duplicate, but for the picture that is about to be poisoned."""
    return changed(
        call,
        number=number,
        arrives_s=call.arrives_s + random.choice([0.0, 0.5, 8.0]),
        prompt=Prompt(prompt, dict(prompt.files)),
        options=call.options | {"seed": number},
        is_apart=False,
    )
