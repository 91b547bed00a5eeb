"""Whisper, beside faster-whisper and transformers."""
