"""The commands that talk to a running server: `status`, `chat` and `bench`."""
