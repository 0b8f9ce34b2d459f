"""The worker process: a synchronous loop that executes plans.

`setup` and `loading` first put the model and its pools on the device. Each plan then takes this path:

    loop      reads it from the socket
    contract  checks it against the worker's `lease`s and `slots`, before anything changes
    runner    makes a `RowState` of each row
    step      adds `drafts`, runs the model, and samples under each lease's penalties and `constraint`
    runner    appends the tokens to the leases' logs
    loop      sends the result

Small steps skip the model's Python: `replayed` does that on the CPU, and `graphs` on a GPU.
"""
