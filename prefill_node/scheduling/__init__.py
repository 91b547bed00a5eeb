"""Which pass runs next, and who holds which slot. No tensors."""
