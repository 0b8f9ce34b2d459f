"""Anthropic's Messages API, as a translation of the engine's chat."""
