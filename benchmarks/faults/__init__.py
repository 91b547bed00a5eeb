"""A long run of seeded faults."""
