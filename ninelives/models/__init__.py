"""The model families, one folder each, and what they share.

A family's `spec.py` reads its config.json, its `layout.py` lists its tensors, and its `forward.py` is its
maths over the kernel interface. The host imports only the first two. docs/models.md shows how to add one.
"""
