"""An LLM inference engine that no request can kill or wedge."""
