"""The mailbox, deadlines, budgets, threads and sandboxes. Nothing here knows of models."""
