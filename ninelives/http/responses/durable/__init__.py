"""Stored responses that outlive the server, in SQLite under --state-dir."""
