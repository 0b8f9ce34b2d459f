"""The block-pool actor: pages, leases and the prefix index."""
