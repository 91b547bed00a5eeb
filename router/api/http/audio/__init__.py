"""OpenAI's routes that transcribe and translate."""
