"""What operators see: metrics and the incident log."""
