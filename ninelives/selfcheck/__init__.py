"""The self-check and the profiling step. They run in a process of their own, the probe, which may crash.

In the host, `examiner` orders `tasks` through `process`, and `verdicts` remembers what has passed. In the
probe, `prober` hands each task to `checks` or to `profile`. On a cluster, `remote` runs all this on a node.
"""
