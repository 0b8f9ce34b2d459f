"""Opens engines with drafts, and reads what became of the drafts."""

from collections import Counter
from contextlib import asynccontextmanager

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from ninelives.config.declarations import read_settings
from ninelives.config.settings import EngineSettings
from ninelives.engine import open_engine
from tests.support.drafting import ALWAYS_DRAFTING
from tests.support.engines import check_calm, is_at_rest, until


def drafts(method, count=3, **keys):
    return {"speculative_config": {"method": method, "num_speculative_tokens": count, **keys}}


@asynccontextmanager
async def open_drafting(model, *, calm=True, **flags):
    """Like `engines.open_engine`, with a worker that never holds drafts back."""
    settings = read_settings(EngineSettings, {"warm_spare": False} | flags)
    async with open_engine(str(model), settings, ALWAYS_DRAFTING) as engine:
        yield engine
        await until(lambda: is_at_rest(msgspec.to_builtins(engine.status())))
        if calm:
            check_calm(msgspec.to_builtins(engine.status()))


def counters(engine):
    """vLLM's counters by their short names, and the accepted drafts by their position."""
    found = Counter()
    for family in text_string_to_metric_families(engine.metrics()):
        for sample in family.samples if family.type == "counter" else ():
            name = family.name.removeprefix("vllm:").removeprefix("spec_decode_")
            found[int(sample.labels["position"]) if "position" in sample.labels else name] += sample.value
    return found
