"""Limits on what one call may make the event loop do."""

import pytest

import ninelives
from tests.support.engines import open_engine


async def test_stop_strings_are_limited_in_total_length(tiny):
    stops = [letter * 1024 for letter in "abcd"]
    async with open_engine(tiny) as engine:
        await engine.generate("Once", stop=stops, max_tokens=1)
        with pytest.raises(ninelives.InvalidRequest, match="4096 characters"):
            await engine.generate("Once", stop=[*stops, "e"])
