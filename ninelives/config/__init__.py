"""Settings, and the resolver that turns them into a deployment before anything loads."""
