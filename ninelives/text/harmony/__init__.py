"""Harmony's prompts and outputs, which are made of messages. `parsers/harmony.py` has the markers."""
