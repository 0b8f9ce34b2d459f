"""The self-check and the profiling step. They run in a process of their own, which may crash."""
