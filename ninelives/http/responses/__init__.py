"""OpenAI's Responses API, as a translation of the engine's chat."""
