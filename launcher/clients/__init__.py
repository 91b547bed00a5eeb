"""The commands that talk to a running server: `status`, `chat`, `warm` and `bench`."""
