"""The self-check and the profiling step. They run in a process of their own, which may crash.

In the host, `driver` orders `tasks` through `process`, and `cache` remembers what has passed. In that
process, `runner` hands each task to `checks` or to `profile`. On a cluster, `remote` runs all this on a node.
"""
