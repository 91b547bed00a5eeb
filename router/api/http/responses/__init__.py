"""OpenAI's Responses API, without its stored state."""
