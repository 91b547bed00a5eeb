"""The Qwen models."""
