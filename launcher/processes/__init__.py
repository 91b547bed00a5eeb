"""Starts, watches and stops the processes of a mesh."""
