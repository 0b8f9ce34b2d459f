"""The engine's intake, without the threads and processes that would leave the simulator's virtual time."""

import asyncio
from dataclasses import replace
from functools import cached_property
from typing import Any

from ninelives.chaos.sim.pictures import FakeLoader, Prompt
from ninelives.chaos.sim.scenario import ANCHOR_GAP
from ninelives.intake import Intake, UncheckedCall, Validate
from ninelives.lifecycle.validation import ValidRequest
from ninelives.media.items import MediaSource
from ninelives.messages.media import MediaSpan
from ninelives.messages.requests import Hints

PREPARE_S = 0.002


class SimulatedIntake(Intake):
    @cached_property
    def loader(self) -> FakeLoader:
        return FakeLoader(self.deployment)

    async def _prepare(self, validate: Validate, *_: object) -> list[ValidRequest]:
        await asyncio.sleep(PREPARE_S)  # in place of a thread
        return [replace(valid, hints=Hints(max(0, len(valid.prompt) - ANCHOR_GAP))) for valid in validate()]

    async def check(self, call: UncheckedCall, **more: Any) -> list[ValidRequest]:
        """No text can spell a mark, so a prompt brings its pictures in place of a chat."""
        prompt, options, charge, *_ = call
        if not isinstance(prompt, Prompt):
            return await super().check(call, **more)
        spans, pixels, salt = [], {}, options.get("cache_salt", "")
        async with self._preparing(charge.account):
            for start, file in prompt.files.items():
                source = MediaSource("image", f"The image at {start}", file)
                (one,) = (await self.loader.load(source, charge, salt=salt, max_tokens=len(prompt))).inputs
                spans.append(MediaSpan(start, one.length, one.digest, one.frames, one.height, one.width))
                pixels[one.digest] = one.pixels
        valids = await super().check(call._replace(prompt=list(prompt)), **more)
        return [replace(valid, media=tuple(spans), pixels=pixels) for valid in valids]
