"""A request from validation to its end: its actor, its supervisor and its readers."""
