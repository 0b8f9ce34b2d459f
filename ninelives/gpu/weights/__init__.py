"""From a model's files to a backend's operations.

`checkpoint` finds a tensor, `slices` cuts out a rank's part, and `loader` hands that to the backend. Until
then it is only a `Stored`, a place in a file, so each backend reads it once, straight into its own layout.
"""
