"""Sends a request along its route, and tries again when a node fails."""
