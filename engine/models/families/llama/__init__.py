"""Meta's Llama models."""
