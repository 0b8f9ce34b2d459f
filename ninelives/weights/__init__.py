"""A model's files, and the tensors in them.

`checkpoint` finds a tensor, a module in `formats` turns quantised ones into the common form of `quantised`,
and `slices` cuts out a rank's part. Until a backend takes that it is only a `Stored`, a place in a file, so
each backend reads it once, straight into its own layout.
"""
