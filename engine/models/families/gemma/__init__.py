"""Google's Gemma models."""
