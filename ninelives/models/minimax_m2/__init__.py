"""MiniMax M2."""
