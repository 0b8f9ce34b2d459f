"""Opens an engine on the watched worker, and compares what it says with transformers."""

import contextlib
import random
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from benchmarks.gpu_check.options import Options, require
from benchmarks.gpu_check.watched import STEPS_FILE, Step
from ninelives import Choice, Engine
from ninelives.config.declarations import read_settings
from ninelives.config.settings import EngineSettings
from ninelives.engine import open_engine
from ninelives.observe.console import configure_logging
from tests.support.tiny_oracle import load_oracle

# Of a logprob. A wrong position or state moves a tiny model's by about 1.
TOLERANCES = {"float32": 5e-3, "bfloat16": 0.3}
TINY_FLAGS = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 256}
_DEFAULTS = {"dtype": "float32", "warm_spare": False, "tuning_time_limit": 0}
GREEDY = {"temperature": 0, "logprobs": 0, "ignore_eos": True}


@contextlib.asynccontextmanager
async def watched_engine(folder: Path, options: Options, **flags: Any) -> AsyncIterator[Engine]:
    """The model's folder also takes the record of its steps."""
    configure_logging()
    (folder / STEPS_FILE).unlink(missing_ok=True)
    settings = read_settings(EngineSettings, _DEFAULTS | {"kernels": options.kernels} | flags)
    async with open_engine(str(folder), settings, ("benchmarks.gpu_check.worker", str(folder))) as engine:
        yield engine


def recorded_steps(folder: Path) -> list[Step]:
    return msgspec.json.Decoder(Step).decode_lines((folder / STEPS_FILE).read_bytes())


def prompts(*lengths: int) -> list[list[int]]:
    rng = random.Random(sum(lengths))
    return [rng.choices(range(10, 256), k=length) for length in lengths]


def require_calm(engine: Engine) -> None:
    incidents = engine.status().incidents
    require(not incidents, f"the engine had to recover: {[(one.cause, one.detail) for one in incidents]}")


def worst_error(folder: Path, choices: Sequence[Choice], dtype: str) -> float:
    """Every token must be transformers' likeliest, or tie with it, and have transformers' logprob."""
    oracle, worst = load_oracle(folder), 0.0
    for choice in choices:
        with torch.no_grad():
            logits = oracle(torch.tensor([choice.prompt_token_ids + choice.token_ids])).logits[0]
        rows = logits.log_softmax(1)[len(choice.prompt_token_ids) - 1 : -1]
        for ahead, (entry, row) in enumerate(zip(choice.logprobs, rows, strict=True)):
            expected = float(row[entry.token_id])
            error = max(abs(entry.logprob - expected), float(row.max()) - expected)
            where = f"token {ahead} after a prompt of {len(choice.prompt_token_ids)}"
            require(error <= TOLERANCES[dtype], f"{where} is {error:.3g} from transformers' logprob")
            worst = max(worst, error)
    return float(f"{worst:.2g}")
