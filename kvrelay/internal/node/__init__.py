"""What prefill and decode nodes have in common."""
