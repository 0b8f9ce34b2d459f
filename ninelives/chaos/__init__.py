"""The chaos harness: a deterministic simulator and a live run against a real server."""
