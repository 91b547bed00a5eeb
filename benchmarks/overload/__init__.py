"""What too much work, or one greedy client, does to the others."""
