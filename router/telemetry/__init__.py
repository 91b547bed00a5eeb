"""A router's metrics, traces and request log."""
