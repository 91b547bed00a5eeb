"""Reads weights from checkpoints, however they are stored."""
