"""Llama, and Qwen2, which is the same with biases on q, k and v."""
