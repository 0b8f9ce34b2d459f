"""Qwen3 and the hybrid Qwen3.5, dense or with routed experts."""
