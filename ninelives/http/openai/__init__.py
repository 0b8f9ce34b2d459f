"""OpenAI's protocols, each a translation of the engine's deltas."""
