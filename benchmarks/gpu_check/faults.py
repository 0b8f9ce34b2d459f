"""Real faults of the device, under live streams."""

import asyncio
import time
from pathlib import Path

from benchmarks.gpu_check.engines import GREEDY, TINY_FLAGS, prompts, watched_engine, worst_error
from benchmarks.gpu_check.options import Checks, Figures, Options, require
from benchmarks.gpu_check.watched import ILLEGAL_ACCESS, OUT_OF_MEMORY
from ninelives import Choice, Engine
from tests.support.tiny import write_tiny

OUTPUT_TOKENS = 300
SPARE_WAIT_S = 180.0


def checks(options: Options) -> Checks:
    return {
        "a standby goes on after an illegal access": lambda: asyncio.run(
            _survive(options, ILLEGAL_ACCESS, 1)
        ),
        "out of memory is recovered in place": lambda: asyncio.run(_survive(options, OUT_OF_MEMORY, 0)),
    }


async def _survive(options: Options, cue: str, restarts: int) -> Figures:
    folder = write_tiny(options.place(cue), "qwen3_5")
    # Only a backend on torch takes torch's own refusal for a shortage.
    flags = {"kernels": "reference"} if options.kernels == "cpu" and cue == OUT_OF_MEMORY else {}
    async with watched_engine(folder, options, **TINY_FLAGS, **flags, warm_spare=bool(restarts)) as engine:
        if restarts:
            await _await_standby(engine)
            (folder / "model.safetensors").rename(folder / "away")  # no successor may need it
        choices = await _stream_through(engine, folder / cue)
        status = engine.status()
        if restarts:
            (folder / "away").rename(folder / "model.safetensors")
            again = await engine.generate(choices[2].prompt_token_ids, max_tokens=1)
            require(again.usage.cached_tokens > 0, "the prefix cache did not outlive the worker")
    require(not (folder / cue).exists(), "the fault was never met")
    require(status.worker_restarts == restarts, f"{status.worker_restarts} workers were replaced")
    causes = [incident.cause for incident in status.incidents]
    require(causes == ["worker crashed" if restarts else "out of memory"], f"the incidents were {causes}")
    require(all(len(choice.token_ids) == OUTPUT_TOKENS for choice in choices), "a stream was cut short")
    error, (incident,) = worst_error(folder, choices, "float32"), status.incidents
    return {"detail": incident.detail, "recovery_s": round(incident.recovery_s or 0, 2), "worst_error": error}


async def _stream_through(engine: Engine, cue: Path) -> list[Choice]:
    """The fault comes once every stream has delivered a token."""
    given = prompts(5, 17, 33, 9)
    choices, is_cued = (
        [Choice(index=index, prompt_token_ids=prompt) for index, prompt in enumerate(given)],
        False,
    )
    async with engine.stream(given, max_tokens=OUTPUT_TOKENS, **GREEDY) as stream:
        async for delta in stream:
            choices[delta.index].token_ids += delta.token_ids
            choices[delta.index].logprobs += delta.logprobs
            if not is_cued and all(choice.token_ids for choice in choices):
                is_cued = True
                cue.touch()  # noqa: ASYNC240 (a GPU could finish while a thread starts)
    return choices


async def _await_standby(engine: Engine) -> None:
    due = time.monotonic() + SPARE_WAIT_S
    while not engine.status().replicas[0].has_standby:
        require(time.monotonic() < due, "no standby was loaded, so memory does not outlive a worker here")
        await asyncio.sleep(0.05)
