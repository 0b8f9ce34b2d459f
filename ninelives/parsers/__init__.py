"""Tool and reasoning parsers: all that ninelives knows of a model's markers.

A parser is one module in this package, with a subclass of `ToolParser` or `ReasoningParser` that has `names`.
`registry.py` finds it. The settings take their choices from there, so a parser imports nothing that is slow.
"""
