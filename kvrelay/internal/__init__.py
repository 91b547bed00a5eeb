"""What kvrelay's own processes share. Not a public API: it may change in any release."""
