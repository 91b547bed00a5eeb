"""Decides which CPUs each process computes on."""
