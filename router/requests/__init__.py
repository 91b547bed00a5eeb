"""What a client may ask for, and the checks on it."""
