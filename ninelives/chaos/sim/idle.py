"""What an idle engine must do with requests of the harness's own, after a run with no faults."""

from ninelives import Engine
from ninelives.chaos.sim.host_faults import SPACING
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.pictures import PAD, Prompt, picture
from ninelives.chaos.sim.scenario import ANCHOR_GAP, window_pages_for_hits
from ninelives.config.resolve import Deployment


async def check_routes(engine: Engine, deployment: Deployment, ledger: Ledger) -> None:
    """Unrelated requests spread evenly, a session keeps to its replica, and a pin holds."""
    replicas = len(engine.status().replicas)
    if replicas == 1 or deployment.settings.max_num_queued_reqs < 100:
        return
    ledger.reach("routes checked")

    async def loads(prompts: list[list[int]], **options: object) -> list[int]:
        async with engine.stream(prompts, max_tokens=9, **options):
            return [one.running + one.waiting for one in engine.status().replicas]

    require, prompts = ledger.require, [[token] for token in range(1, 2 * replicas + 1)]
    async with engine.stream(prompts[:2], max_tokens=9, ignore_eos=True, data_parallel_rank=0):
        require(set(await loads(prompts[2:])) == {2}, "requests were not shared by load")
    first = await loads(prompts[:1], session_id="own")
    require(await loads(prompts[1:2], session_id="own") == first, "a session changed its replica")
    require((await loads(prompts, data_parallel_rank=1))[1] == len(prompts), "a pin did not hold")


async def check_hits(engine: Engine, deployment: Deployment, ledger: Ledger) -> None:
    """If the pools have room, a repeat hits, and so does a shared prefix's third request."""
    capacity = deployment.capacity
    size, slots = capacity.page_size, capacity.num_slots
    if not deployment.settings.enable_prefix_caching or 0 < slots < 8 or capacity.longest_log < 100:
        return
    if capacity.window:
        if capacity.num_window_pages < window_pages_for_hits(capacity):
            return
        ledger.reach("window hits checked")
    hits = []
    for rest in (2, 2, 3, 4):
        result = await engine.generate([1] * 33 + [rest] * 25, max_tokens=1, cache_salt="hits")
        hits.append(result.usage.cached_tokens)
    ledger.reach("hits checked")
    ledger.require(hits[1] >= (58 - ANCHOR_GAP) // size * size, "a repeated prompt missed the cache")
    ledger.require(hits[3] > 33 // size * size - SPACING.min_gain, "a shared prefix missed the cache")


async def check_encodings(engine: Engine, deployment: Deployment, ledger: Ledger) -> None:
    """A picture is encoded once for all its choices and after any text, and again only under another salt."""
    if deployment.media is None:
        return
    counts = []
    for text, salt in (([1], "own"), ([2, 2], "own"), ([1], "other")):
        before, prompt = ledger.branches["span encoded"], [*text, *[PAD] * 4, 9]
        with_picture = Prompt(prompt, {len(text): picture(2, 2, 7)})
        await engine.generate(with_picture, max_tokens=1, n=3, cache_salt=salt, data_parallel_rank=0)
        counts.append(ledger.branches["span encoded"] - before)
    ledger.reach("encodings checked")
    ledger.require(counts == [1, 0, 1], f"a picture was encoded {counts} times, for two texts and a new salt")
