"""Mailbox, timer and restart budget. Nothing here knows of models."""
