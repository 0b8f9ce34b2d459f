"""Mailbox, deadline, turns, restart budget and child processes. Nothing here knows of models."""
