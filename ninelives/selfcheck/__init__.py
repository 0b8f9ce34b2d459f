"""The self-check and the profiling step. They run in a process of their own, which may crash.

In the host, `driver` sends `tasks` to that `process`, `tuning` picks the fastest kernels, and `cache`
remembers the results. In the child, `runner` hands each task to `checks`, `trials`, `invariance` or
`profile`. On a cluster, `remote` runs all this on a node.
"""
