"""Runs the work of reading requests away from the event loop, which the streams need."""
