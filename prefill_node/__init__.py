"""The prefill node: runs a prompt in one pass, and streams its KV layer by layer."""
