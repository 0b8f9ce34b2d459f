"""The block-pool actor: pages, state slots, leases and the prefix cache."""
