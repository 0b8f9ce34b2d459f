"""Model shapes and capacity arithmetic, as data."""
