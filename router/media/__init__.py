"""Fetches, checks and decodes the pictures and recordings that clients send."""
