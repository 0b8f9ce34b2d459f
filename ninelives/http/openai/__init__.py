"""The protocols that answer in choices: chat, completions, and vLLM's routes for token ids."""
