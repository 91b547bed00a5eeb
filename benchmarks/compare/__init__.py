"""kvrelay beside its peers."""
