"""Structured output: from what a request asks for to a matcher of llguidance."""
