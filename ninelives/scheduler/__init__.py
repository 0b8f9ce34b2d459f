"""The scheduler actor: queues, the token budget and preemption."""
