"""Reads flags, environment variables and the config file into settings."""
