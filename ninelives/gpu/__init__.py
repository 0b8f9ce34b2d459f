"""The device side, CPU included.

The modules at this level run in the host and never import torch. A plan passes down through them, and its
result comes back the same way:

    step      pairs each plan with its result
    keeper    owns the worker and its spare, and says how one was lost
    group     makes several ranks look like one worker
    process   one worker on this machine; `ray/` is the same on a cluster, and `launcher` chooses
    wire      the frames on the socket

`worker/` runs in that process. It builds a forward file of `models/` from `weights/`, on a backend of
`kernels/`. Before any of that, `probe/` checks the backend in a process of its own.
"""
