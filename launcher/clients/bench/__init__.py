"""`kvrelay bench`: loads any OpenAI-compatible server, and says how it coped."""
