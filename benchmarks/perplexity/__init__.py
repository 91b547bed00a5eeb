"""What quantisation costs in accuracy."""
