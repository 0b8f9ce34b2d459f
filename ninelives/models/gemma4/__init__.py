"""Gemma 4: dense, with routed experts, and the small E2B and E4B."""
