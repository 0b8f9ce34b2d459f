"""The supervisor of one replica: its scheduler, block pool, GPU-step actor and worker."""
