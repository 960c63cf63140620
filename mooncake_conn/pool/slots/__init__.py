"""Gets slots for writers, by growth or by eviction, and locks blocks for readers."""
