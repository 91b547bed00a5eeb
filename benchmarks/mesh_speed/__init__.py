"""What clients see of a running mesh."""
