"""The `ninelives` command."""
