"""What runs on the compute thread."""
