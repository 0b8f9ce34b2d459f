"""The GPU-step actor, and the worker processes behind it. A CPU counts as a device too.

The modules at this level run in the host and never import torch. A plan passes down through them, and its
result comes back the same way:

    step      pairs each plan with its result
    worker supervisor    owns the worker and its spare, and says how one was lost
    group     makes several ranks look like one worker
    process   one worker on this machine; `cluster` does the same on Ray
    wire      the frames on the socket

`worker/` runs in that process.
"""
