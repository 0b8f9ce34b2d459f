"""The worker process: a synchronous loop that executes plans."""
