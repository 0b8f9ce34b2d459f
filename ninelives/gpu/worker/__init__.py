"""The worker process: a synchronous loop that keeps up to two steps on the device.

`startup` first has `setup` and `loading` put the model and its `caches` on the device.
Each plan then takes this path:

    loop      reads it from the socket
    contract  checks it against the worker's `lease`s and `slots`, before anything changes
    runner    writes what has changed into the `ForwardBatch`
    step      queues the `drafts`, the forward pass and the sampler, under each lease's `constraint`
    results   reads the tokens, usually after the next step has been launched
    loop      sends them

A decode step skips the model's Python. The CPU kernels record it, and on a GPU `graphs` captures it.
"""
