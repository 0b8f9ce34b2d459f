"""Times ninelives through HTTP against other engines, which take turns at each workload."""
