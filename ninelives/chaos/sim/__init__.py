"""The simulator: the real actors, supervisors and codec, with a virtual clock and fake workers."""
