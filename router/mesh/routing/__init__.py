"""Chooses the nodes for a request, with pure functions."""
