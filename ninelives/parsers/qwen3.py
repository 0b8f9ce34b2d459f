"""The thinking of Qwen3 and Qwen3.5."""

from ninelives.parsers.base import ReasoningParser


class Qwen3ReasoningParser(ReasoningParser):
    names = ("qwen3",)
    opener = "<think>"
    closer = "</think>"
    padding = "\n"
    gap = "\n\n"
