"""A model's files: where they are, and what can be read from them without torch."""
